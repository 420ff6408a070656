"""The order of a run: start the stacks, warm them up, and take each measure in rounds."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence, Set
from pathlib import Path

import psutil

from pdserve.tools.bench import load
from pdserve.tools.bench.report import number
from scripts.compare import (
    admission,
    agreement,
    commands,
    follow_up,
    goodput,
    mixes,
    overload,
    processes,
    repeats,
    scale,
    serving,
    simulated,
)
from scripts.compare.config import AUTO, MEASURES, OF_PLACEMENT, ON_THEIR_OWN, OURS, Config
from scripts.compare.samples import Samples
from scripts.compare.serving import Figures
from scripts.compare.stack import Failed, Stack, running

# The measures that a step serves, and the step. A stack takes it if any of them applies.
_Step = tuple[set[str], Callable[[Stack], Awaitable[Figures]]]
_WarmUp = Callable[[Stack, Collection[str]], Awaitable[None]]

_INTERLEAVED = {
    "picture": serving.picture,
    "text": serving.text,
    "conversation": repeats.conversation,
    "beside-videos": serving.beside_videos,
    "streams": serving.streams,
    "interference": serving.interference,
}
_IDLE_SECONDS = 2
_LEAST_FREE_BYTES = 1 << 30


def _require_memory() -> None:
    """Fails the run if memory is short, since a stack would then be timed while it pages, or be killed."""
    if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
        raise Failed("less than 1 GiB of memory is free: pass --in-turn, or fewer --stacks")


class Run:
    """Takes the measures that the settings ask for, and adds their figures to the samples."""

    def __init__(self, config: Config, samples: Samples) -> None:
        self._config = config
        self._samples = samples
        self._logs = config.out / "logs"
        self._goodput = goodput.Goodput()
        self._began = time.monotonic()

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:5.0f} s  {text}", flush=True)

    def _note(self, stack: str, figures: Figures) -> None:
        self._samples.add(stack, figures)
        self._say(f"{stack}: " + ", ".join(f"{name} {number(v)}" for name, v in figures.items() if ":" not in name))

    async def all(self) -> None:
        config = self._config
        with load.undisturbed():
            for names in self._groups(MEASURES.keys() - OF_PLACEMENT - ON_THEIR_OWN):
                await self._side_by_side(names)
            for names in self._groups(OF_PLACEMENT):
                await self._placement(names)
            if "overload" in config.measures:
                await self._overload()
            for _ in range(config.rounds if "scale" in config.measures else 0):
                self._note(OURS, await scale.measure(self._logs, config.start_seconds))
        # A simulation has an event loop of its own, so it needs another thread.
        for _ in range(config.rounds if "choosing" in config.measures else 0):
            self._note(OURS, await asyncio.to_thread(simulated.choosing))
        if config.trace:  # Every round would give the same.
            self._note(OURS, await asyncio.to_thread(simulated.on_trace, config.trace))

    def _groups(self, measures: Set[str]) -> list[list[str]]:
        """The stacks that these measures need, grouped as they are up together."""
        config = self._config
        names = [name for name in config.stacks if measures & set(config.measures_of(name))]
        return [[name] for name in names] if config.in_turn else [names] if names else []

    async def _overload(self) -> None:
        config = self._config
        recipe = commands.narrow(config, overload.SEQUENCES, overload.LEASE_SECONDS)
        async with running(recipe, self._logs, config.start_seconds) as stack:
            await serving.warm_up(stack, ["overload"])
            for _ in range(config.rounds):
                self._note(OURS, await overload.measure(stack))

    @contextlib.asynccontextmanager
    async def _together(self, names: Sequence[str], logs: Path, warm_up: _WarmUp) -> AsyncIterator[list[Stack]]:
        config = self._config
        async with contextlib.AsyncExitStack() as started:
            stacks: dict[str, Stack] = {}
            for name in names:
                _require_memory()
                self._say(f"starting {name}")
                ours = stacks.get(OURS) if name == AUTO else None
                recipe = commands.auto(ours.recipe) if ours else commands.recipe(name, config)
                stacks[name] = await started.enter_async_context(running(recipe, logs, config.start_seconds, ours))
                await warm_up(stacks[name], config.measures_of(name))
            await self._note_idle(list(stacks.values()))
            yield list(stacks.values())

    async def _placement(self, names: Sequence[str]) -> None:
        (logs := self._logs / "placement").mkdir(exist_ok=True)
        predict = "plan" in self._config.measures
        # Each mix goes round all the stacks before the next, so that the figures of a ratio are close in time.
        steps: list[_Step] = [({"mixes", "plan"}, functools.partial(mixes.measure, m, predict)) for m in mixes.MIXES]
        steps += [({"goodput"}, self._goodput), ({"follow-up"}, follow_up.measure)]
        async with self._together(names, logs, mixes.warm_up) as stacks:
            await self._rounds(stacks, steps, self._config.rounds)

    async def _side_by_side(self, names: Sequence[str]) -> None:
        config = self._config
        async with self._together(names, self._logs, serving.warm_up) as stacks:
            await self._rounds(stacks, [({name}, measure) for name, measure in _INTERLEAVED.items()], config.rounds)
            # The repeats have their own rounds, so that no other measure's media pushes theirs out of a cache.
            for name in (name for name in repeats.ITEMS if name in config.measures):
                repeat = repeats.Repeat.of(name)
                await self._rounds(stacks, [({name}, repeat.show)], 1)
                await self._rounds(stacks, [({name}, repeat.ask)], config.rounds)
            # The remaining measures need only our stack, and the memory that the others hold.
            for other in (stack for stack in stacks if stack.name != OURS):
                other.stop()
            for ours in (stack for stack in stacks if stack.name == OURS):
                await self._ours_alone(ours)

    async def _note_idle(self, stacks: Sequence[Stack]) -> None:
        """Notes the cores that each idle stack uses, since the stack that is being measured has to do without them."""
        await asyncio.sleep(1)
        idle = await asyncio.gather(*(processes.busy_cores(s.children.values(), _IDLE_SECONDS) for s in stacks))
        for stack, cores in zip(stacks, idle, strict=True):
            stack.idle_cores = cores
            self._note(stack.name, {"idle_cores": cores})

    async def _rounds(self, stacks: Sequence[Stack], steps: Sequence[_Step], count: int) -> None:
        for round_ in range(count):
            # Each round starts with another stack, so that none always follows the same one.
            first = round_ % len(stacks)
            for (names, measure), stack in itertools.product(steps, [*stacks[first:], *stacks[:first]]):
                if names & set(self._config.measures_of(stack.name)):
                    _require_memory()
                    self._note(stack.name, await measure(stack))
                    await stack.settle()

    async def _ours_alone(self, stack: Stack) -> None:
        for _ in range(self._config.rounds if "agreement" in self._config.measures else 0):
            self._note(agreement.VLLM_BENCH, await agreement.theirs(stack))
            self._note(agreement.PDSERVE_BENCH, await agreement.ours(stack))
        if "admission" in self._config.measures:
            async for figures in admission.rounds(stack, self._config.rounds):
                self._note(OURS, figures)
