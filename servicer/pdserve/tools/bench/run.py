"""One run: warm up, then build, send and sum up the requests of each step."""

import asyncio
import dataclasses
import random
import time
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pdserve.tools.bench import figures, load, report
from pdserve.tools.bench.config import BenchConfig, Step
from pdserve.tools.bench.results import Level, Results
from pdserve.tools.bench.targets.grpc_target import GrpcTarget
from pdserve.tools.bench.targets.openai_target import OpenAiTarget
from pdserve.tools.bench.targets.target import Body, Target
from pdserve.tools.bench.workloads import dataset
from pdserve.tools.bench.workloads.replay import Replay
from pdserve.tools.bench.workloads.synthetic import Synthetic


async def measure(config: BenchConfig) -> Results:
    started = datetime.now(UTC).isoformat(timespec="seconds")
    target: Target = (
        GrpcTarget(config.endpoint, config.api_key, config.tls)
        if config.grpc
        else OpenAiTarget(config.endpoint, config.api, config.api_key, config.tls)
    )
    try:
        model = config.model or await target.model()
        if isinstance(replay := config.workload, Replay):
            context = replay.context_tokens or await target.context_tokens(model)
            config = dataclasses.replace(config, workload=replay.fitted(context, config.api))
        run = _Run(config, target, model)
        warm_up = await run.step(Step(config.warm_up, concurrency=1), "warm-up") if config.warm_up else None
        levels = [await run.step(each, report.load_name(each)) for each in config.steps]
    finally:
        await target.close()
    return Results(
        pdserve_version=metadata.version("pdserve"),
        started=started,
        endpoint=config.endpoint,
        protocol="grpc" if config.grpc else "openai",
        api=config.api,
        model=model,
        seed=config.seed,
        workload=_describe(config.workload, config),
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


def _describe(source: Synthetic | dataset.Dataset | Replay, config: BenchConfig) -> dict[str, Any]:
    shared = {"output_tokens": config.output_tokens, "ignore_eos": config.ignore_eos, "extra_body": config.extra_body}
    if isinstance(source, Replay):
        return shared | source.described()
    if isinstance(source, dataset.Dataset):
        return {"dataset": source.path.name.encode(errors="replace").decode(), "lines": len(source.bodies), **shared}
    return dataclasses.asdict(source) | shared


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # The bar is seldom redrawn, since drawing takes the interpreter's lock from the streams that are being timed.
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)


class _Run:
    """Sends the steps of one run. All draw from one seeded generator, so that a seed repeats the whole run."""

    def __init__(self, config: BenchConfig, target: Target, model: str) -> None:
        self._config = config
        self._target = target
        self._model = model
        self._workload = config.workload
        self._rng = random.Random(config.seed)
        self._prompts = config.workload.prompts(config.api, self._rng)
        self._turns = config.workload.turns if isinstance(config.workload, Synthetic) else 1

    def _script(self) -> load.ConversationScript:
        body = _complete(next(self._prompts), self._model, self._config)
        questions = self._workload.questions(self._rng) if isinstance(self._workload, Synthetic) else []
        return load.ConversationScript(self._target.encode(body), list(map(self._target.encode_message, questions)))

    async def _build(self, count: int, on_built: Callable[[], None]) -> list[load.ConversationScript]:
        scripts = []
        for _ in range(count):
            scripts.append(self._script())
            on_built()
            # Building can take long, and Ctrl-C is only seen at an await.
            await asyncio.sleep(0)
        return scripts

    async def step(self, step: Step, name: str) -> Level:
        with _progress() as progress:
            bar = progress.add_task(f"{name}: building requests", total=step.requests)
            sender = load.Sender(self._target, self._config.timeout_seconds, lambda: progress.advance(bar))
            if step.speed and isinstance(self._workload, Replay):
                # A trace's prompts may come to gigabytes, so each is built only when it is next.
                self._prompts = self._workload.prompts(self._config.api, self._rng)
                times = self._workload.seconds(step.speed)
                count, sending = len(times), sender.at_times((self._script() for _ in times), times)
            else:
                count, scripts = step.requests, await self._build(step.requests, sender.on_end)
                sending = (
                    sender.at_rate(scripts, step.rate, self._rng)
                    if step.rate
                    else sender.at_concurrency(scripts, step.concurrency or 1)
                )
            progress.reset(bar, description=name, total=count * self._turns)
            with load.undisturbed():
                cpu = time.process_time()
                records = await sending
                cpu = time.process_time() - cpu
        return figures.level(
            records,
            concurrency=step.concurrency,
            rate=step.rate,
            speed=step.speed,
            limits=self._config.limits,
            cpu_seconds=cpu,
            turns=self._turns,
        )
