"""Long prompts on the paced worker. On a CPU, no other decode worker has chunked prefill or so long a context."""

import grpc
import pytest

from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs
from scripts.paced import launch
from scripts.processes import Fleet, wait_until
from tests.support.engines.real import salt

STEPS = "vllm:inter_token_latency_seconds_count"


def both_legs(decode, tokens, max_tokens, cache_salt="", **hint):
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    request = {"token_ids": {"ids": range(100, 100 + tokens)}, "sampling": sampling, "cache_salt": cache_salt or salt()}
    return decode.Decode(wb.DecodeRequest(request=request, hint=hint), timeout=120)


def answer(events):
    return [token for event in events for token in event.delta.token_ids]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("logs"), launch.ENVIRONMENT) as fleet:
        yield fleet.worker("decode", launch.model(), *launch.FLAGS, program=launch.PDSERVE).wait_ready()


@pytest.fixture
def decode(worker):
    with grpc.insecure_channel(worker.address) as channel:
        yield stubs.DecodeServiceStub(channel)


def test_a_stream_goes_on_while_a_prompt_is_computed_in_chunks(worker, decode):
    expected, before = answer(both_legs(decode, 8000, 1)), worker.metric(STEPS)
    stream = both_legs(decode, 10, 20_000)
    wait_until(lambda: worker.metric(STEPS) > before, 20, "the stream's tokens")
    before = worker.metric(STEPS)
    assert answer(both_legs(decode, 8000, 1, chunk_tokens=64)) == expected
    assert worker.metric(STEPS) - before > 120
    stream.cancel()


def test_the_block_hashes_of_a_history_count_as_hits(worker, decode):
    for tokens in (4200, 4400):
        answer(both_legs(decode, tokens, 1, cache_salt="one conversation"))
    wait_until(lambda: worker.metric("pdserve_block_hashes_total", outcome="hit") == 128, 20, "the hits to be counted")
    assert worker.metric("pdserve_block_hashes_total", outcome="miss") >= 128
