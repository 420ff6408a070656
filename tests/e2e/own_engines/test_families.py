"""Models and layouts beyond one dense engine. `make test-families` has more."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from pdserve.client import pb
from pdserve_engine import envelope
from pdserve_engine.handoff import Handoff
from scripts import models
from scripts.processes import Fleet, wait_until
from scripts.samples import part, picture, user
from tests.support import http
from tests.support.engines import async_worker, families, faulty_worker
from tests.support.engines.families import (
    FAMILIES,
    ON_CPU,
    PICTURE,
    PRODUCTION,
    SAMPLINGS,
    SHORT,
    random_ids,
    same_answer,
)
from tests.support.engines.real import GREEDY, Direct, Stack, salt

WINDOW, BLOCK = 192, 32
# At this length, the window of the prompt's last position is the last to reach a block that prefill then drops.
EDGE = WINDOW + BLOCK - 1
GEMMA = FAMILIES["sliding window"]
# In one the first token is prefill's, and in the other decode's.
BOTH_MODES = [SAMPLINGS["greedy"], SAMPLINGS["seeded"]]
ENGINE = (*families.SMALL, *GEMMA.flags, "--dtype=float32")


def program(module):
    return (sys.executable, "-P", module.__file__)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    (model,) = models.built("gemma3")
    # From 0.35 on, the CPU build wants a NUMA node for each data-parallel rank, unless this is set to anything.
    with Fleet(tmp_path_factory.mktemp("logs"), {"VLLM_CPU_SIM_MULTI_NUMA": "0"}) as fleet:
        single = fleet.single_server(model, *ENGINE)
        workers = [fleet.worker(role, model, *ENGINE, program=program(faulty_worker)) for role in ("prefill", "decode")]
        processes = (single, *workers, fleet.router(workers[:1], workers[1:]))
        yield Stack(fleet, *(process.wait_ready() for process in processes))


@contextlib.contextmanager
def other_pair(stack, prefill=None, decode=None, **options):
    """A router, a prefill worker and a decode worker. A role with no flags keeps the stack's own worker."""
    (model,), own = models.built("gemma3"), {"prefill": prefill, "decode": decode}
    new = {role: stack.fleet.worker(role, model, *ENGINE, *flags, **options) for role, flags in own.items() if flags}
    workers = [new.get(role, getattr(stack, role)) for role in own]
    router = stack.fleet.router(workers[:1], workers[1:])
    try:
        yield [process.wait_ready() for process in (*workers, router)]
    finally:
        for process in (*new.values(), router):
            process.child.kill()


def test_a_sliding_window(stack):
    families.main_job(stack, GEMMA)


@pytest.mark.parametrize("sampling", ["greedy", "seeded"])
def test_every_length_across_a_block_past_the_window(stack, sampling):
    for length in range(WINDOW, WINDOW + BLOCK + 2):
        same_answer(stack, {"prompt": random_ids(length), **SAMPLINGS[sampling]})


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
def test_the_windows_edge_with_pictures_scores_choices_and_cached_blocks(stack, sampling):
    shortest = http.ask(stack.router, {"messages": user("a", PICTURE), **SHORT})["usage"]["prompt_tokens"]
    for length in (EDGE, EDGE + 1, EDGE + BLOCK):
        same_answer(stack, {"messages": user("a" + " a" * (length - shortest), PICTURE), **sampling})
        same_answer(stack, {"prompt": random_ids(length), "prompt_logprobs": 1, **sampling})
        for _ in range(2):
            same_answer(stack, {"prompt": random_ids(length, 1), "cache_salt": str(sampling), **sampling})
    same_answer(stack, {"prompt": random_ids(EDGE), **sampling, "n": 3, "temperature": 1, "seed": 1})


@pytest.mark.parametrize("sampling", [{}, families.SEEDED, {"presence_penalty": 1}], ids=str)
def test_a_resume_on_the_windows_edge(stack, sampling):
    for length in range(EDGE - 4, EDGE + 2):
        body = {"prompt": random_ids(length), **GREEDY, "max_tokens": 24, **sampling}
        stack.check(body, families.resumed(stack.router, body["prompt"], 3, **sampling))


def _prefilled(direct):
    request = pb.GenerateRequest(
        token_ids={"ids": random_ids(EDGE)}, sampling={"temperature": 0, "max_tokens": 4}, cache_salt=salt()
    )
    return direct.prefill(request).continuation


def test_a_caller_that_drops_prefills_token_is_refused_and_not_answered_wrongly(stack):
    continuation = _prefilled(direct := Direct(stack.prefill, stack.decode))
    del continuation.choices[0].token_ids[:]
    with pytest.raises(grpc.RpcError, match="needs the token that prefill sampled"):
        direct.decode(continuation)
    stack.wait_until_idle()


def test_a_failed_load_of_several_cache_groups_is_no_answer(stack):
    choice = (continuation := _prefilled(direct := Direct(stack.prefill, stack.decode))).choices[0]
    handoff = envelope.unpack(choice.handoff, Handoff)
    handoff.transfer.params["remote_block_ids"][-1][-1] = 2**30
    choice.handoff = envelope.pack(handoff)
    with pytest.raises(grpc.RpcError, match="KV transfer failed"):
        direct.decode(continuation)
    stack.wait_until_idle()


def test_check_passes_and_fails_once_the_window_fix_is_taken_out(stack):
    moved = stack.decode.metric("vllm:nixl_bytes_transferred_sum")
    report = families.run_check(stack.router)
    assert report["passed"], families.faults(report)
    (pair,) = report["pairs"]
    assert {result["verdict"] for result in pair["results"]} == {"same"}
    assert 0 < pair["transfer"]["kv_bytes"] < stack.decode.metric("vllm:nixl_bytes_transferred_sum") - moved

    def switch_the_fix():
        for worker in (stack.prefill, stack.decode):
            worker.signal(faulty_worker.SWITCH_WINDOW_FIX, "worker")

    switch_the_fix()
    try:
        report = families.run_check(stack.router)
    finally:
        switch_the_fix()
    assert not report["passed"]
    wrong = {result["case"] for result in families.faults(report)}
    assert wrong and wrong <= {f"{EDGE} tokens, seeded", f"{EDGE + BLOCK} tokens, seeded"}


@pytest.mark.slow
def test_tensor_parallelism_1_to_2(stack):
    with other_pair(stack, decode=["--tensor-parallel-size=2"]) as (_, decode, router):
        families.main_job(stack, GEMMA, router, decode, BOTH_MODES)
        same_answer(stack, {"prompt": random_ids(EDGE), **families.SEEDED}, router)


@pytest.mark.slow
def test_data_parallelism_2_keeps_a_conversation_on_its_rank(stack):
    with other_pair(stack, prefill=["--data-parallel-size=2"]) as (prefill, _, router):
        families.main_job(stack, GEMMA, router, samplings=BOTH_MODES)
        for number in range(12):
            first = user(f"{number} " + "word " * 2 * BLOCK)
            http.ask(router, {"messages": first, **SHORT})
            later = [*first, {"role": "assistant", "content": "Yes."}, *user("Go on.")]
            usage = http.ask(router, {"messages": later, **SHORT})["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= 2 * BLOCK
        assert all(prefill.metric("vllm:prompt_tokens_total", engine=rank) for rank in "01")
        for number in range(4):  # These end on prefill, which has to tell the right rank to free them.
            http.ask(router, {"prompt": random_ids(99, number), **SHORT, "max_tokens": 1})
        stack.wait_until_idle(prefill, seconds=10)

        prefill.family()[-1].send_signal(signal.SIGKILL)
        wait_until(lambda: not prefill.child.alive, 60, "the worker to exit with its rank")


@pytest.mark.slow
def test_the_async_scheduler_with_preemptions(stack):
    flags = ["--async-scheduling"]
    small = [*flags, "--num-gpu-blocks-override=130"]
    with other_pair(stack, flags, small, program=program(async_worker)) as (prefill, decode, router):
        assert all("GuardedAsyncScheduler" in worker.child.log.read_text() for worker in (prefill, decode))
        families.main_job(stack, GEMMA, router, decode, BOTH_MODES)
        long = {**GREEDY, "max_tokens": 400}
        bodies = [{"messages": user("Describe this.", part("image", picture(n))), **long} for n in range(6)]
        bodies += [{"prompt": random_ids(EDGE, n), **long, **families.SEEDED} for n in range(4)]
        with ThreadPoolExecutor(len(bodies)) as threads:
            list(threads.map(lambda body: stack.same_tokens({**body, "cache_salt": salt()}, router), bodies))
        assert decode.metric("vllm:num_preemptions_total")
        http.ask(router, {"prompt": random_ids(99), **SHORT, "max_tokens": 1})
        stack.wait_until_idle(prefill, decode, seconds=10)
        assert not prefill.metric("vllm:nixl_num_kv_expired_reqs_total")


OWN_ENGINES = {"Mamba2 hybrid": FAMILIES["Mamba2 hybrid"]}
if not ON_CPU:
    OWN_ENGINES |= {f"{name} at production defaults": family for name, family in PRODUCTION.items()}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("family", OWN_ENGINES.values(), ids=OWN_ENGINES)
@pytest.mark.slow
def test_a_family_with_the_workers_own_defaults(family, tmp_path):
    with families.started(family, tmp_path) as stack:
        families.main_job(stack, family)
        report = families.run_check(stack.router)
        assert report["passed"], families.faults(report)
