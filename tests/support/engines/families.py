"""The main job on any family of models: every answer has to be one engine's."""

import contextlib
import json
import random
import subprocess
from dataclasses import dataclass, field

from pdserve.cli.up.children import PDSERVE
from pdserve.client import Client, pb
from pdserve_engine.process import device
from pdserve_proto.v1.router_pb2 import ProbeRequest
from scripts import models
from scripts.processes import Fleet
from scripts.reference import TIE_EPSILON, Expected
from scripts.samples import part, picture, user, video
from tests.support import http
from tests.support.engines.real import GREEDY, Stack, salt

ON_CPU = device.detect() == "cpu"
# Small enough for several engines on one machine, and otherwise whatever the worker or vLLM chooses.
FITS = ("--served-model-name=tiny", "--max-model-len=1280", "--gpu-memory-utilization=0.1")
SMALL = (
    *FITS,
    "--kv-cache-memory-bytes=128M",
    "--skip-mm-profiling",
    "--enforce-eager",
    "--enable-prompt-tokens-details",
)
BF16_TIE = 0.25

SHORT = {**GREEDY, "max_tokens": 8}
SEEDED = {"temperature": 1, "seed": 3}
SAMPLINGS = {
    "greedy": {},
    "seeded": SEEDED,
    "penalised": {"frequency_penalty": 1, "presence_penalty": 1},
    "constrained": {"structured_outputs": {"regex": "[a-z ]{200}"}},
}
PICTURE, CLIP = part("image", picture(1)), part("video", video(1))


@dataclass(frozen=True)
class Family:
    model: str
    flags: tuple = ()
    """For every engine."""
    cpu_needs: tuple = ("--dtype=float32",)
    """What a worker gives itself on a CPU, and plain `vllm serve` has to be told."""
    prefill: tuple = ()
    decode: tuple = ()
    media: tuple = ()
    base: tuple = SMALL
    samples_on_cpu: bool = True
    shortest_on_cpu: int = 1
    drafter: dict = field(default_factory=dict)

    @property
    def tie(self):
        return TIE_EPSILON if ON_CPU and "--dtype=float32" in self.cpu_needs else BF16_TIE

    @property
    def samplings(self):
        return [each for each in SAMPLINGS.values() if each is not SEEDED or self.samples_on_cpu or not ON_CPU]


def speculation(drafter, tokens):
    drafter = {key: str(models.built(value)[0]) if key == "model" else value for key, value in drafter.items()}
    return (f"--speculative-config={json.dumps({**drafter, 'num_speculative_tokens': tokens})}",) if drafter else ()


@contextlib.contextmanager
def started(family, logs):
    """With a drafter, the roles draft to different depths, and the single engine does not speculate."""
    (model,), shared = models.built(family.model), (*family.base, *family.flags)
    with Fleet(logs) as fleet:
        single = fleet.single_server(model, *shared, *family.cpu_needs * ON_CPU)
        prefill = fleet.worker("prefill", model, *shared, *family.prefill, *speculation(family.drafter, 2))
        decode = fleet.worker("decode", model, *shared, *family.decode, *speculation(family.drafter, 3))
        processes = (single, prefill, decode, fleet.router([prefill], [decode]))
        yield Stack(fleet, *(process.wait_ready() for process in processes), tie=family.tie)


def random_ids(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(100, 40000), k=length)


def same_answer(stack, body, router=None):
    """In float32 the logprobs have to agree too: a wrong position can leave the likeliest token as it was."""
    body = {**SHORT, "cache_salt": salt(), **body}
    if stack.tie == TIE_EPSILON:
        stack.same_reply(Expected.body(body), router)
    elif body["temperature"] == 0:
        stack.same_tokens(body, router)
    else:  # In 16 bits a draw may fall either way. `pdserve check` judges those by their logprobs.
        assert http.ask(router or stack.router, body)["usage"]["completion_tokens"] == body["max_tokens"]


def resumed(router, prompt, after, model="", **sampling):
    """The tokens of an answer that is resumed once."""
    options = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, **sampling}
    request = pb.GenerateRequest(model=model, token_ids={"ids": prompt}, sampling=options, cache_salt=salt())
    with Client(router.address) as client:
        prefill, decode = (member.info.worker_id for member in client.workers())
        probe = ProbeRequest(
            request=request, prefill_worker_id=prefill, decode_worker_id=decode, resume_after_tokens=after
        )
        answer = client.probe(probe)
    assert len(answer.summary.legs) == 4
    return list(answer.choices[0].token_ids)


def main_job(stack, family, router=None, decode=None, samplings=None):
    router, decode = router or stack.router, decode or stack.decode
    with Client(router.address) as client:
        block = client.workers()[0].info.kv_block_size
    shortest = family.shortest_on_cpu if ON_CPU else 1
    loaded = decode.metric("vllm:nixl_bytes_transferred_sum")
    processed = decode.metric("pdserve_media_processed_total")
    for sampling in samplings or family.samplings:
        for length in (shortest, shortest + 1, shortest + 2, block - 1, block, block + 1, block + 2, 2 * block + 7):
            same_answer(stack, {"prompt": random_ids(length), **sampling}, router)
        for item in family.media:
            same_answer(stack, {"messages": user("Describe this.", item), **sampling}, router)
        same_answer(stack, {"prompt": random_ids(block + 3), "prompt_logprobs": 0, **sampling}, router)
    for sampling in ({}, {"frequency_penalty": 1}):
        for length in (block - 3, block - 2):
            body = {"prompt": random_ids(length), **GREEDY, "max_tokens": 24, **sampling}
            stack.check(body, resumed(router, body["prompt"], 3, **sampling))
    assert decode.metric("vllm:nixl_bytes_transferred_sum") > loaded
    assert decode.metric("pdserve_media_processed_total") == processed
    assert not router.metric("pdserve_resumes_total")
    stack.wait_until_idle(decode)


def run_check(router):
    done = subprocess.run([*PDSERVE, "check", "--json", f"--router={router.address}"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["passed"])
    return report


def faults(report):
    results = [result for pair in report["pairs"] for result in pair["results"]]
    return [*report["faults"], *(result for result in results if result["verdict"] in ("wrong", "failed"))]


_BF16 = "--dtype=bfloat16"
_NO_PREFIX_CACHE = "--no-enable-prefix-caching"
_TP2, _DP2 = ("--tensor-parallel-size=2",), ("--data-parallel-size=2",)
_NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}

FAMILIES = {
    "sliding window": Family("gemma3", ("--block-size=32",), media=(PICTURE,)),
    "Mamba2 hybrid": Family("granite_hybrid", cpu_needs=("--dtype=float32", _NO_PREFIX_CACHE)),
    "gated delta net hybrid": Family(
        "qwen3_5", cpu_needs=(_BF16, _NO_PREFIX_CACHE), media=(PICTURE, CLIP), shortest_on_cpu=3
    ),
    "tensor parallelism 1 to 2": Family("qwen2_5_vl", decode=_TP2, media=(PICTURE, CLIP)),
    "tensor parallelism 2 to 2": Family("qwen2_5_vl", prefill=_TP2, decode=_TP2, media=(PICTURE, CLIP)),
    "data parallelism 2": Family("mistral3", prefill=_DP2, decode=_DP2, media=(PICTURE,)),
    "fp8 KV": Family("llava_onevision", ("--kv-cache-dtype=fp8",), (_BF16,), media=(PICTURE, CLIP)),
    "n-grams on decode alone": Family("glm4v", decode=speculation(_NGRAM, 3), media=(PICTURE,), samples_on_cpu=False),
    "n-grams with a sliding window": Family("gemma3", ("--block-size=32",), drafter=_NGRAM, samples_on_cpu=False),
    "EAGLE": Family("llama", drafter={"method": "eagle", "model": "llama_eagle"}, samples_on_cpu=False),
    "a draft model": Family("llama", drafter={"method": "draft_model", "model": "llama_draft"}, samples_on_cpu=False),
}
LATENT = Family("deepseek_v3", cpu_needs=("--dtype=float32", "--max-num-seqs=1"))
if not ON_CPU:
    FAMILIES["latent attention and experts"] = LATENT
# On a GPU: bfloat16, CUDA graphs, vLLM's own block size, chunked prefill, async scheduling and a profiled cache.
PRODUCTION = {
    "dense": Family("Qwen3-VL-random", (_BF16,), ("--enforce-eager",), media=(PICTURE, CLIP), base=FITS),
    "sliding window": Family("gemma3", (_BF16,), ("--enforce-eager",), media=(PICTURE,), base=FITS),
}
