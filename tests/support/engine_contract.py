"""What every engine must do behind the workers. The scripted engine and vLLM both run these.

A subclass's module supplies the fixture `workers`: a prefill and a decode `Process`.
"""

import grpc
import pytest

from pdserve.client import pb
from pdserve_proto.v1 import worker_pb2 as wb
from scripts.processes import wait_until
from tests.support.engines.real import Direct, salt


def request(**sampling):
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, **sampling}
    return pb.GenerateRequest(token_ids={"ids": [*range(32, 122)] * 3}, sampling=options, cache_salt=salt())


def held(worker):
    return worker.metric("pdserve_worker_kv_blocks_used")


class EngineContract:
    @pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 1}], ids=["plain", "stateful"])
    def test_two_legs_one_leg_and_a_resume_give_the_same_tokens(self, workers, sampling):
        direct, asked = Direct(*workers), request(**sampling)
        alone = direct.decode_stub.Decode(wb.DecodeRequest(request=request(**sampling)))
        expected = [token for event in alone for token in event.delta.token_ids]
        response = direct.prefill(asked)
        assert len(response.deltas) == (0 if sampling else 1)
        assert direct.decode(response.continuation) == expected
        response.continuation.choices[0].token_ids[:] = expected[:5]
        assert direct.decode(direct.prefill(asked, resume=response.continuation).continuation) == expected

    @pytest.mark.parametrize("way", ["decode", "release", "abandon"])
    def test_kv_is_held_until_it_is_settled(self, workers, way):
        direct, prefill_id = Direct(*workers), salt()
        continuation = direct.prefill(request(), prefill_id=prefill_id).continuation
        wait_until(lambda: held(workers[0]), 5, "the KV to be held")
        if way == "abandon":
            direct.prefill_stub.Abandon(wb.AbandonRequest(prefill_id=prefill_id))
        else:
            getattr(direct, way)(continuation)
        wait_until(lambda: not any(map(held, workers)), 5, "the KV to be freed")

    def test_a_repeated_prompt_is_cached(self, workers):
        direct, asked = Direct(*workers), request(max_tokens=1)
        assert [direct.prefill(asked).prompt.cached_tokens for _ in range(2)] == [0, 256]

    @pytest.mark.parametrize("forgotten", [False, True])
    def test_an_answer_is_precomputed_only_on_top_of_its_prompts_kv(self, workers, forgotten):
        direct, asked = Direct(*workers), request(max_tokens=260)
        continuation = direct.prefill(asked).continuation
        continuation.choices[0].token_ids[:] = answer = direct.decode(continuation)
        wait_until(lambda: not held(workers[0]), 5, "the KV to be freed")
        if forgotten:
            assert direct.prefill_common.ResetCache(wb.ResetCacheRequest()).emptied
        done = direct.prefill_stub.Precompute(wb.PrecomputeRequest(answered=continuation)).tokens
        asked.token_ids.ids.extend([*answer, 33])
        asked.sampling.max_tokens = 12
        response = direct.prefill(asked)
        assert response.prompt.cached_tokens == (0 if forgotten else 270 + done) and (done >= 242) != forgotten
        asked.cache_salt = salt()
        assert direct.decode(response.continuation) == direct.decode(direct.prefill(asked).continuation)

    def test_a_callers_mistake_is_typed(self, workers):
        asked = request()
        asked.output.logprobs = 50
        with pytest.raises(grpc.RpcError, match="logprobs") as caught:
            Direct(*workers).prefill(asked)
        assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
