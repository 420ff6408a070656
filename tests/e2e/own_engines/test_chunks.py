"""A prompt beside streams, on the paced worker. No other decode worker has chunked prefill on a CPU."""

import grpc

from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs
from scripts.paced import launch
from scripts.processes import Fleet, wait_until
from tests.support.engines.real import salt

STEPS = "vllm:inter_token_latency_seconds_count"


def both_legs(decode, tokens, max_tokens, **hint):
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    request = {"token_ids": {"ids": range(100, 100 + tokens)}, "sampling": sampling, "cache_salt": salt()}
    return decode.Decode(wb.DecodeRequest(request=request, hint=hint), timeout=120)


def answer(events):
    return [token for event in events for token in event.delta.token_ids]


def test_a_stream_goes_on_while_a_prompt_is_computed_in_chunks(tmp_path):
    with Fleet(tmp_path, launch.ENVIRONMENT) as fleet:
        worker = fleet.worker("decode", launch.model(), *launch.FLAGS, program=launch.PDSERVE).wait_ready()
        with grpc.insecure_channel(worker.address) as channel:
            decode = stubs.DecodeServiceStub(channel)
            expected, before = answer(both_legs(decode, 8000, 1)), worker.metric(STEPS)
            stream = both_legs(decode, 10, 20_000)
            wait_until(lambda: worker.metric(STEPS) > before, 20, "the stream's tokens")
            before = worker.metric(STEPS)
            assert answer(both_legs(decode, 8000, 1, chunk_tokens=64)) == expected
            assert worker.metric(STEPS) - before > 120
            stream.cancel()
