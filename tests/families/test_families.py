"""`make test-families`: the main job and `pdserve check` on every family, each with engines of its own."""

import subprocess

import pytest

from pdserve.cli.up.children import PDSERVE
from pdserve_engine.vllm import cpu
from scripts import models
from tests.support import http
from tests.support.engines import families
from tests.support.engines.families import FAMILIES, ON_CPU, PRODUCTION, SEEDED, SHORT, random_ids
from tests.support.engines.spanning import serves_until_its_follower_is_lost

ALL = FAMILIES | {f"{name} in bfloat16": family for name, family in PRODUCTION.items()}
REFUSED = {"video pruning": ("qwen2_5_vl", "--video-pruning-rate=0.5")}
if ON_CPU:
    REFUSED["tiers for a hybrid"] = ("granite_hybrid", "--kv-offloading-size=1")
if ON_CPU and not cpu.has_fp8():
    REFUSED["fp8 KV without AVX-512"] = (ALL.pop("fp8 KV").model, "--kv-cache-dtype=fp8")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("family", ALL.values(), ids=ALL)
def test_every_answer_is_one_engines(family, tmp_path):
    with families.started(family, tmp_path) as stack:
        families.main_job(stack, family)
        if family.drafter or not family.samples_on_cpu:
            assert stack.decode.metric("vllm:spec_decode_num_draft_tokens_total")
        if ON_CPU and not family.samples_on_cpu:
            refusal = http.post(stack.router, {"prompt": "a b c", **SHORT, **SEEDED})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "temperature")
        if ON_CPU and family.shortest_on_cpu > 1:
            refusal = http.post(stack.router, {"prompt": random_ids(family.shortest_on_cpu - 1), **SHORT})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "prompt")
        report = families.run_check(stack.router)
        assert report["passed"], families.faults(report)
        stack.wait_until_idle()


if ON_CPU:

    def test_latent_attention_is_equal_when_greedy_and_the_check_finds_that_a_resume_is_not(tmp_path):
        """vLLM's CPU build gives one position other logprobs in a prompt than in an answer, on one server too."""
        with families.started(families.LATENT, tmp_path) as stack:
            for length in (1, 2, 15, 16, 17, 39, 300):
                families.same_answer(stack, {"prompt": random_ids(length)})
            for name in ("seeded", "penalised", "constrained"):
                refusal = http.post(stack.router, {"prompt": "a b c", **SHORT, **families.SAMPLINGS[name]})
                assert refusal.status_code == 400 and "latent attention" in refusal.text
            wrong = [result["case"] for result in families.faults(families.run_check(stack.router))]
            assert wrong and all(case.endswith("resumed") for case in wrong)


@pytest.mark.parametrize(
    ("layout", "loss"), [("--tensor-parallel-size=2", "killed"), ("--data-parallel-size=2", "cut off")]
)
def test_ranks_on_two_hosts_serve_and_the_worker_fails_when_its_follower_is_lost(tmp_path, layout, loss):
    serves_until_its_follower_is_lost(tmp_path, layout, loss)


@pytest.mark.parametrize(("model", "flag"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_run_is_refused_by_name(model, flag):
    done = subprocess.run([*PDSERVE, "prefill", *models.built(model), flag], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith(f"pdserve: {flag.partition('=')[0]} is not supported")
