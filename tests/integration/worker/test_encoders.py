"""Encoders are best effort: whatever one does, the caller gets the answer that prefill alone would give."""

import asyncio
import itertools

import pytest

from pdserve.worker.media import encoders as calls
from scripts.samples import part, user
from tests.support.cluster import until

_NUMBERS = itertools.count()


def about(*sizes):
    files = [str(next(_NUMBERS)).encode().ljust(size) for size in sizes]
    return {"messages": user("say: fine", *(part("image", file) for file in files))}


async def start(cluster, count=1, flags=(), **settings):
    for _ in range(count):
        await cluster.worker("encode", *flags, **settings)
    await cluster.start(encode_from_pixels=100)
    await until(lambda: sum(bool(each.worker) for each in cluster.router.router.pool.connections) == 2 + count)
    return cluster.encoders


async def ask(cluster, body):
    assert (await cluster.ask(body))["choices"][0]["text"] == "fine"


def processed(*workers):
    return [each.metric("pdserve_media_processed_total") for each in workers]


def outcomes(cluster, *names):
    return [cluster.prefill.metric("pdserve_encoded_media_total", outcome=name) for name in names]


async def test_one_requests_new_items_are_spread_side_by_side_and_a_small_one_stays(cluster):
    everyone = asyncio.Barrier(3)
    for encoder in await start(cluster, 3):
        encoder.at("media", everyone.wait)
    await ask(cluster, body := about(3_000_000, 100, 99, 5000))
    await ask(cluster, body)
    assert processed(*cluster.encoders, cluster.prefill, cluster.decode) == [1, 1, 1, 1, 0]
    assert outcomes(cluster, "encoded", "small") == [3, 1]
    assert cluster.router.metric("pdserve_workers", role="encode") == 3


async def test_an_idle_prefill_sends_items_in_order_and_a_busy_one_all_at_once(cluster):
    (encoder,), under_way, done = await start(cluster), [], asyncio.Event()

    async def encode_slowly():
        await asyncio.sleep(0.05)
        under_way.append(encoder.state.requests)

    encoder.at("media", encode_slowly, times=6)
    await ask(cluster, about(*[100] * 6))
    assert len(under_way) == 6 and max(under_way) < 4  # A call that has been answered may not have ended yet.

    encoder.at("media", done.wait, times=7)
    other = asyncio.create_task(ask(cluster, about(100)))
    await until(lambda: encoder.state.requests == 1)
    many = asyncio.create_task(ask(cluster, about(*[100] * 6)))
    await until(lambda: encoder.state.requests == 7)
    done.set()
    await asyncio.gather(other, many)


async def test_what_a_full_encoder_turns_away_stays_on_prefill_and_it_is_asked_again(cluster):
    (encoder,) = await start(cluster, max_requests=1)
    encoder.at("media", lambda: until(lambda: processed(cluster.prefill) == [2]))
    await ask(cluster, about(100, 100, 100))
    await ask(cluster, about(100))
    assert outcomes(cluster, "encoded", "busy", "failed") == [2, 2, 0]


@pytest.mark.parametrize("fault", ["fails", "hangs", "freezes", "dies"])
async def test_the_caller_sees_nothing_of_an_encoder_that(cluster, fault, monkeypatch):
    (encoder,) = await start(cluster, progress_timeout_seconds=0.3 if fault == "hangs" else 60)
    if fault == "freezes":
        monkeypatch.setattr(calls, "_SILENT_SECONDS", 0.2)
    reached = encoder.at("media", RuntimeError("broken")) if fault == "fails" else encoder.hang("media")
    asking = asyncio.create_task(ask(cluster, about(100)))
    await until(reached.is_set)
    if fault == "dies":
        await encoder.kill()
    await asking
    await ask(cluster, about(100))
    assert processed(encoder, cluster.prefill) == [0, 2] and not cluster.router.metric("pdserve_resumes_total")
    if fault != "dies":
        await until(lambda: not encoder.state.requests)
    await cluster.settled()


async def test_a_caller_who_leaves_frees_the_encoder(cluster):
    (encoder,) = await start(cluster)
    reached, asking = encoder.hang("media"), asyncio.create_task(ask(cluster, about(100, 100)))
    await until(reached.is_set)
    asking.cancel()
    await until(lambda: not encoder.state.requests)
    await cluster.settled()
    assert outcomes(cluster, "failed") == [0]


async def test_an_encoder_of_other_weights_is_named_and_gets_nothing(cluster):
    (encoder,) = await start(cluster, model="another")
    await ask(cluster, about(100))
    assert "no prefill worker can use it" in str(await cluster.router.status())
    assert processed(encoder, cluster.prefill) == [0, 1]
    assert not cluster.router.metric("pdserve_workers", role="encode")
