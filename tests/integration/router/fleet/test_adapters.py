"""LoRA adapters are models, served only by workers that have the same weights under that name."""

import grpc
import pytest

from pdserve.client import pb
from pdserve_proto.v1 import worker_pb2 as wb
from tests.support import http

PROMPT = {"prompt": "x" * 100, "max_tokens": 20}


async def fleet(cluster, prefills, decodes, **router):
    """Each worker is given as the weights of its adapter "a", if it has one."""
    for role, each in (("prefill", prefills), ("decode", decodes)):
        for weights in each:
            await cluster.worker(role, *([f"--lora-modules=a={weights}"] if weights else []))
    await cluster.add_router(**router)
    await cluster.joined(*cluster.prefills, *cluster.decodes)


async def listed(cluster):
    async with cluster.session.get(cluster.router.url + "/v1/models") as response:
        return {card["id"]: card["parent"] for card in (await response.json())["data"]}


async def test_an_adapter_is_a_model_with_answers_and_a_cache_of_its_own(cluster):
    await fleet(cluster, ["1"], ["1"])
    assert await listed(cluster) == {"m": None, "a": "m"}
    answers = [await cluster.client.complete(pb.GenerateRequest(model=m, text="x" * 100)) for m in ("", "a", "m", "a")]
    texts = [answer.choices[0].text for answer in answers]
    assert texts[0] == texts[2] != texts[1] == texts[3]
    assert [answer.summary.usage.cached_tokens for answer in answers] == [0, 0, 96, 96]
    async with cluster.post({**PROMPT, "model": "a"}) as response:
        assert (await response.json())["model"] == "a"


async def test_only_workers_with_the_same_weights_serve_it_together(cluster):
    await fleet(cluster, ["", "1", "2"], ["", "2", "3", "3"])
    for number in range(12):
        answer = await cluster.client.complete(pb.GenerateRequest(model="a", text=str(number)))
        assert [leg.worker_id for leg in answer.summary.legs] == [cluster.prefills[2].id, cluster.decodes[1].id]


async def test_an_adapter_with_no_pair_is_not_listed_or_served(cluster):
    await fleet(cluster, ["1"], ["2"], worker_wait_seconds=0.1)
    assert await listed(cluster) == {"m": None}
    assert (await cluster.refusal({**PROMPT, "model": "a"}))["code"] == 503
    assert (await cluster.refusal({**PROMPT, "model": "b"}))["code"] == 404


@pytest.mark.parametrize("stream", [True, False])
async def test_an_answer_is_never_continued_with_other_weights(cluster, stream):
    await fleet(cluster, ["1", "2"], ["1", "2"], worker_wait_seconds=0.1)
    body = {**PROMPT, "model": "a"}
    first = (await cluster.ask(body))["choices"][0]["text"]
    dying = next(worker for worker in cluster.decodes if worker.engine.tokens_generated)
    dying.die("step", skip=5)
    if stream:
        async with cluster.post(http.streamed(body)) as response:
            *chunks, last = http.events(await response.text())
        assert first.startswith(http.gather(chunks)["choices"][0]["text"]) and last["error"]["code"] == 503
    else:
        started_over, second = [(await cluster.ask(body))["choices"][0]["text"] for _ in range(2)]
        assert started_over == second != first


async def test_decode_refuses_a_continuation_of_other_weights_and_releases_its_kv(cluster):
    await fleet(cluster, ["1"], ["2"])
    prefill, decode = await cluster.direct()
    prefilled = await prefill.Prefill(cluster.prefill_request(pb.GenerateRequest(model="a", text="x")))
    with pytest.raises(grpc.RpcError, match="does not have the adapter 'a' with the same weights"):
        await decode.Decode(wb.DecodeRequest(continuation=prefilled.continuation)).read()
    await cluster.settled()
