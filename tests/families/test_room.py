"""The blocks and bytes that a choice is charged, against those that real engines hold and move."""

import re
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
        # A state's block has padding, which does not move. Its size depends on the state's type, and so on the CPU.
        padded = re.search(r"Padding mamba page size by ([\d.]+)%", decode.child.log.read_text())
        state = footprint.block_bytes / (1 + float(padded[1]) / 100) if padded else footprint.block_bytes
        padding = sum(footprint.block_bytes - state for group in footprint.groups if group.state_blocks)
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
            assert decode.metric(MOVED) - moved == pytest.approx(response.kv_bytes - padding, rel=1e-3)
