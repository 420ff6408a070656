"""One run: warm up, then build, send and sum up the requests of each step."""

import asyncio
import contextlib
import dataclasses
import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pdserve.bench import dataset, figures, load, report
from pdserve.bench.config import BenchConfig, Step
from pdserve.bench.grpc_target import GrpcTarget
from pdserve.bench.openai_target import OpenAiTarget
from pdserve.bench.results import Level, Results
from pdserve.bench.target import Body, Target


async def measure(config: BenchConfig) -> Results:
    started, rng = datetime.now(UTC).isoformat(timespec="seconds"), random.Random(config.seed)
    async with contextlib.aclosing(_Run(config, rng)) as run:
        model = config.model or await run.target.model()
        bodies = (_complete(prompt, model, config) for prompt in config.workload.prompts(config.api, rng))
        warm_up = await run.step(Step(config.warm_up, concurrency=1), bodies, "warm-up") if config.warm_up else None
        levels = [await run.step(each, bodies, report.load_name(each.concurrency, each.rate)) for each in config.steps]
    return Results(
        pdserve_version=metadata.version("pdserve"),
        started=started,
        endpoint=config.endpoint,
        protocol="grpc" if config.grpc else "openai",
        api=config.api,
        model=model,
        seed=config.seed,
        workload=_describe(config),
        goodput_limits=config.limits,
        max_failure_rate=float(config.max_failure_rate),
        warm_up=warm_up,
        levels=levels,
    )


def _complete(prompt: Body, model: str, config: BenchConfig) -> Body:
    body = {"model": model, **({"ignore_eos": True} if config.ignore_eos else {}), **prompt, **config.extra_body}
    if body.keys().isdisjoint(dataset.LENGTH_FIELDS):
        body["max_tokens"] = config.output_tokens
    return body


def _describe(config: BenchConfig) -> dict[str, Any]:
    source = config.workload
    if isinstance(source, dataset.Dataset):
        own = {"dataset": source.path.name.encode(errors="replace").decode(), "lines": len(source.bodies)}
    else:
        own = dataclasses.asdict(source)
    shared = {"output_tokens": config.output_tokens, "ignore_eos": config.ignore_eos, "extra_body": config.extra_body}
    return own | shared


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Drawing takes the interpreter's lock from the streams that are being timed, so it is rare.
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)


class _Run:
    def __init__(self, config: BenchConfig, rng: random.Random) -> None:
        self._config = config
        self._rng = rng
        self.target: Target = (
            GrpcTarget(config.endpoint, config.api_key, config.tls)
            if config.grpc
            else OpenAiTarget(config.endpoint, config.api, config.api_key, config.tls)
        )

    async def step(self, step: Step, bodies: Iterator[Body], name: str) -> Level:
        with _progress() as progress:
            bar = progress.add_task(f"{name}: building requests", total=step.requests)
            payloads = []
            for _ in range(step.requests):
                payloads.append(self.target.encode(next(bodies)))
                progress.advance(bar)
                # Building can take long, and Ctrl-C is only seen at an await.
                await asyncio.sleep(0)
            progress.reset(bar, description=name)
            sender = load.Sender(self.target, self._config.timeout_seconds, lambda: progress.advance(bar))
            with load.undisturbed():
                cpu = time.process_time()
                if step.rate:
                    traces = await sender.at_rate(payloads, step.rate, self._rng)
                else:
                    traces = await sender.at_concurrency(payloads, step.concurrency or 1)
                cpu = time.process_time() - cpu
        limits = self._config.limits
        return figures.level(traces, concurrency=step.concurrency, rate=step.rate, limits=limits, cpu_seconds=cpu)

    async def aclose(self) -> None:
        await self.target.close()
