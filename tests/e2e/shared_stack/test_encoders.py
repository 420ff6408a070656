"""Media through an encoder."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdserve_engine.vllm.compat import releases
from scripts import models
from scripts.processes import wait_until
from scripts.samples import interleaved, part, picture, video
from tests.e2e.conftest import ENGINE
from tests.support import http
from tests.support.engines import families
from tests.support.engines.families import SHORT, same_answer

PROCESSED = "pdserve_media_processed_total"

pytestmark = pytest.mark.skipif(
    families.ON_CPU and not releases.installed().first_runner, reason="this release's CPU runner cannot be an encoder"
)


@pytest.fixture(scope="module")
def encoder(engines):
    worker = engines[0].fleet.worker("encode", models.qwen3_vl(), *ENGINE)
    yield worker.wait_ready()
    worker.child.kill()


@pytest.fixture
def router(stack, encoder):
    flags = (f"--encode={encoder.address}", "--encode-from-pixels=0")
    with stack.other_router([stack.prefill], [stack.decode], *flags) as router:
        wait_until(lambda: router.metric("pdserve_workers", role="encode"), 20, "the encoder to join")
        yield router


def test_pictures_and_video_give_one_servers_answers_and_only_the_encoder_processes_them(stack, encoder, router):
    before = [each.metric(PROCESSED) for each in (stack.prefill, stack.decode, encoder)]
    first, second, clip = part("image", picture(9001)), part("image", picture(9002)), part("video", video(9003))
    same_answer(stack, {"messages": interleaved("Describe this.", first)}, router)
    same_answer(stack, {"messages": interleaved(clip, "And these?", second, first, second), **families.SEEDED}, router)
    smaller = {"mm_processor_kwargs": {"size": {"shortest_edge": 1024, "longest_edge": 4096}}}
    same_answer(stack, {"messages": interleaved(first), **smaller, "n": 2, **families.SEEDED}, router)
    after = [each.metric(PROCESSED) for each in (stack.prefill, stack.decode, encoder)]
    assert [now - then for now, then in zip(after, before, strict=True)] == [0, 0, 4]
    # A caller who asks for the processor's own tensors gets them.
    stack.same_json(
        "/v1/chat/completions/render", {"messages": interleaved(first), "model": "tiny"}, ["request_id", "features"]
    )


def test_a_bad_file_gets_the_same_error_and_does_not_put_the_encoder_out(stack, router):
    body = {"messages": interleaved(part("image", picture(9004)[:300])), **SHORT}
    ours, usual = (http.post(each, body) for each in (router, stack.router))
    assert (ours.status_code, ours.json()) == (400, usual.json())
    assert not stack.prefill.metric("pdserve_encoded_media_total", outcome="failed")


def test_check_tries_the_encoder(router):
    report = families.run_check(router)
    assert report["passed"], families.faults(report)
    assert [each["verdict"] for each in report["pairs"][0]["results"] if "encoder" in each["case"]] == ["same"]


def test_an_encoder_that_is_killed_in_mid_request_costs_the_caller_nothing(stack, encoder, router):
    processed = stack.prefill.metric(PROCESSED)
    encoder.signal(signal.SIGSTOP, "engine")
    with ThreadPoolExecutor() as threads:
        body = {"messages": interleaved(part("video", video(9005)), part("image", picture(9006)))}
        answer = threads.submit(same_answer, stack, body, router)
        wait_until(lambda: encoder.metric("pdserve_worker_requests") == 2, 20, "the encoder to have both items")
        encoder.signal(signal.SIGKILL)
        answer.result()
    assert stack.prefill.metric(PROCESSED) == processed + 2 and not router.metric("pdserve_resumes_total")
