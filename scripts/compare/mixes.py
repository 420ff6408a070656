"""Requests per second under steady load of one kind, and what `pdserve plan` predicts for it."""

import asyncio
import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from pdserve.cli.up.children import PDSERVE
from pdserve.tools.bench.load import Sender
from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import shares
from scripts.compare.commands import HOST
from scripts.compare.serving import Figures, timed
from scripts.compare.stack import Failed, Stack
from scripts.paced import pace

CALLERS, SKIPPED, MEASURED = 32, 64, 64


@dataclass(frozen=True)
class Mix:
    """One kind of traffic."""

    name: str
    """The prefix of the names of this mix's figures."""
    label: str
    prompt: Synthetic
    output_tokens: int


MIXES = (
    Mix("mix_long_prompts", "long prompts", Synthetic(input_tokens=4000), 16),
    Mix("mix_balanced", "balanced", Synthetic(input_tokens=1000), 100),
    Mix("mix_long_answers", "long answers", Synthetic(input_tokens=100), 200),
)


def engine(mix: Mix) -> Figures:
    """The rate of two emulated GPUs that each stream to half of the callers, with prompts spread evenly over steps."""
    callers, prompt = CALLERS // 2, mix.prompt.input_tokens
    streams = [(prompt + mix.output_tokens // 2, 1)] * callers
    chunk = callers * prompt // mix.output_tokens
    step = pace.step_seconds([*streams, ((prompt - chunk) // 2, chunk)])
    return {f"{mix.name}_per_second": CALLERS / (mix.output_tokens * step)}


async def warm_up(stack: Stack) -> None:
    """Sends several requests of each mix at once, so that all of a stack's engines meet each kind."""
    for mix in MIXES:
        stack.summed_up(await stack.sender.at_concurrency(stack.payloads(mix.prompt, 8, 8), 8), 8)


async def steady(sender: Sender, payloads: Iterator[bytes]) -> tuple[list[BenchRecord], list[BenchRecord]]:
    """Returns the requests that ran wholly under full load, and all that were sent.

    The callers' first requests meet an empty stack, and their second ones arrive in a bunch, so both are left out. The
    load stays on until the last measured request has ended, and what is open then is cancelled.
    """
    records: list[BenchRecord] = []
    done = asyncio.Event()

    async def caller() -> None:
        while not done.is_set():
            records.append(record := BenchRecord())
            await sender.one(next(payloads), record)
            if record.failure or sum(bool(each.ended) for each in records[SKIPPED : SKIPPED + MEASURED]) == MEASURED:
                done.set()

    async with asyncio.TaskGroup() as group:
        callers = [group.create_task(caller()) for _ in range(CALLERS)]
        await done.wait()
        for task in callers:
            task.cancel()
    return records[SKIPPED : SKIPPED + MEASURED], records


def per_second(measured: list[BenchRecord]) -> float:
    """The request rate by Little's law. Answers end in waves, so a plain count would depend on where it stopped."""
    return CALLERS / statistics.fmean(record.ended - record.sent for record in measured)


async def measure(mix: Mix, stack: Stack) -> Figures:
    ready = stack.payloads(mix.prompt, mix.output_tokens, SKIPPED + MEASURED + 2 * CALLERS)
    spare = (stack.payloads(mix.prompt, mix.output_tokens, 1)[0] for _ in itertools.count())
    async with shares.noted(stack, mix.name) as found:
        measured, sent = await steady(stack.sender, itertools.chain(ready, spare))
    stack.require_success(sent)
    level = stack.summed_up(measured, mix.output_tokens)
    return {
        f"{mix.name}_per_second": per_second(measured),
        f"{mix.name}_gap_p99_ms": timed(level.between_tokens_ms).p99,
        f"{mix.name}_prompt_tokens": level.prompt_tokens / level.requests,
        **found,
    }


async def predicted(mix: Mix, stack: Stack) -> Figures:
    """Runs the mix, and sets against its rate the one that `pdserve plan` predicts from the workers' speeds."""
    found = await measure(mix, stack)
    prompt_tokens = round(found[f"{mix.name}_prompt_tokens"])
    await stack.settle()
    assert stack.recipe.router
    path = stack.logs / f"plan-{mix.name}.json"
    command = [*PDSERVE, "plan", f"--router={HOST}:{stack.recipe.router.grpc_port}", "--workers=2"]
    command += [f"--callers={CALLERS}", f"--prompt-tokens={prompt_tokens}", f"--output-tokens={mix.output_tokens}"]
    await stack.run("pdserve plan", [*command, f"--json={path}"])
    for layout in json.loads(path.read_text())["layouts"]:
        if (layout["prefill"], layout["decode"], layout["placement"]) == (1, 1, "split"):
            return {f"{mix.name}_predicted_ratio": layout["requests_per_second"] / found[f"{mix.name}_per_second"]}
    raise Failed(f"{path} has no layout with one prefill worker and one decode worker")
