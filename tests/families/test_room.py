"""The blocks and bytes that a choice is charged, against those that real engines hold and move."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from pdserve.client import pb
from pdserve.contract.capacity import footprint_of
from scripts import models
from scripts.processes import Fleet, wait_until
from tests.support.engines.families import FAMILIES, SMALL, random_ids
from tests.support.engines.real import Direct, salt

ANSWER = 100
USED, MOVED = "pdserve_worker_kv_blocks_used", "vllm:nixl_bytes_transferred_sum"


@pytest.mark.parametrize(("name", "ranks"), [("sliding window", 2), ("gated delta net hybrid", 1)])
def test_a_choice_is_charged_what_the_engines_hold_and_move(name, ranks, tmp_path):
    family = FAMILIES[name]
    (model,), flags = models.built(family.model), (*SMALL, *family.flags)
    own = (f"--data-parallel-size={ranks}", "--max-num-seqs=8", "--max-num-active-seqs=5")
    # From 0.35 on, the CPU build wants a NUMA node for each data-parallel rank, unless this is set to anything.
    with Fleet(tmp_path, {"VLLM_CPU_SIM_MULTI_NUMA": "0"}) as fleet, ThreadPoolExecutor(1) as thread:
        workers = fleet.worker("prefill", model, *flags), fleet.worker("decode", model, *flags, *own)
        prefill, decode = (worker.wait_ready() for worker in workers)
        direct = Direct(prefill, decode)
        footprint = footprint_of(direct.decode_info)
        assert len(footprint.groups) > 1 and direct.decode_info.max_sequences == 5 * ranks
        for length in (40, 223, 224, 700, 1000):
            sampling = {"max_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
            request = pb.GenerateRequest(token_ids={"ids": random_ids(length)}, sampling=sampling, cache_salt=salt())
            response, moved = direct.prefill(request), decode.metric(MOVED)
            held = footprint.held(length)
            wait_until(lambda held=held: prefill.metric(USED) == held, 10, f"prefill to hold {held} blocks")

            answer, seen = thread.submit(direct.decode, response.continuation), []
            while wait([answer], timeout=0.1).not_done:
                seen.append(decode.metric(USED))
            assert len(answer.result()) == ANSWER
            most = max(footprint.held(tokens, footprint.spare_tokens) for tokens in range(length, length + ANSWER))
            assert held <= max(seen) <= most

            wait_until(lambda: not (prefill.metric(USED) or decode.metric(USED)), 10, "the blocks to be freed")
            # A state's block has some padding, which does not move.
            assert 0.8 * response.kv_bytes <= decode.metric(MOVED) - moved <= response.kv_bytes
            print(name, length, held, max(seen), most, response.kv_bytes, decode.metric(MOVED) - moved)
