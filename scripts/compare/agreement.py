"""`vllm bench serve` and `pdserve bench`, on the same workload against our router."""

import json
import secrets

from pdserve.cli.up.children import PDSERVE
from pdserve.tools.bench import results
from scripts.compare import peers
from scripts.compare.serving import Figures, timed
from scripts.compare.stack import Failed, Stack

VLLM_BENCH, PDSERVE_BENCH = "vllm bench serve", "pdserve bench"

_INPUT_TOKENS, _OUTPUT_TOKENS, _REQUESTS, _CONCURRENCY = 256, 64, 128, 8


async def theirs(stack: Stack) -> Figures:
    path = stack.logs / "vllm-bench-serve.json"
    path.unlink(missing_ok=True)
    command = [str(peers.BIN / "vllm"), "bench", "serve", "--backend=openai", f"--base-url={stack.url}"]
    command += [f"--model={stack.recipe.model}", "--dataset-name=random", f"--seed={secrets.randbits(31)}"]
    command += [f"--random-input-len={_INPUT_TOKENS}", f"--random-output-len={_OUTPUT_TOKENS}", "--ignore-eos"]
    command += [f"--num-prompts={_REQUESTS}", f"--max-concurrency={_CONCURRENCY}", "--temperature=0"]
    command += ["--disable-tqdm", "--save-result", f"--result-dir={path.parent}", f"--result-filename={path.name}"]
    await stack.run(VLLM_BENCH, command)
    found = json.loads(path.read_text())
    if found["failed"] or found["completed"] != _REQUESTS:
        raise Failed(f"`{VLLM_BENCH}` completed {found['completed']} of {_REQUESTS} requests (logs: {stack.logs})")
    return {
        "agreement_prompt_tokens": found["total_input_tokens"],
        "agreement_output_tokens": found["total_output_tokens"],
        "agreement_tokens_per_second": found["output_throughput"],
        "agreement_first_token_ms": found["median_ttft_ms"],
        "agreement_between_tokens_ms": found["median_itl_ms"],
        "agreement_per_token_ms": found["median_tpot_ms"],
    }


async def ours(stack: Stack) -> Figures:
    path = stack.logs / "pdserve-bench.json"
    command = [*PDSERVE, "bench", f"--url={stack.url}/v1", "--api=completions", '--extra-body={"temperature": 0}']
    command += [f"--input-tokens={_INPUT_TOKENS}", f"--output-tokens={_OUTPUT_TOKENS}", f"--requests={_REQUESTS}"]
    await stack.run(PDSERVE_BENCH, [*command, f"--concurrency={_CONCURRENCY}", f"--json={path}"])
    (level,) = results.read(path).levels
    return {
        "agreement_prompt_tokens": level.prompt_tokens,
        "agreement_output_tokens": level.output_tokens,
        "agreement_tokens_per_second": level.output_tokens_per_second,
        "agreement_first_token_ms": timed(level.first_token_ms).p50,
        "agreement_between_tokens_ms": timed(level.between_tokens_ms).p50,
        "agreement_per_token_ms": timed(level.per_token_ms).p50,
    }
