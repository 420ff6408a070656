"""The order of a run: start the stacks, warm them up, and take each measure in rounds."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

import psutil

from pdserve.bench import load
from pdserve.bench.report import number
from scripts.compare import admission, agreement, commands, processes, scale, serving
from scripts.compare.config import OURS, Config
from scripts.compare.samples import Samples
from scripts.compare.serving import Figures
from scripts.compare.stack import Failed, Stack, running

_INTERLEAVED = {
    "picture": serving.picture,
    "text": serving.text,
    "streams": serving.streams,
    "interference": serving.interference,
}
_IDLE_SECONDS = 2
_LEAST_FREE_BYTES = 1 << 30


def _require_memory() -> None:
    """Short of memory, a stack would be timed while it pages, or be killed."""
    if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
        raise Failed("less than 1 GiB of memory is free: pass --in-turn, or fewer --stacks")


class Run:
    def __init__(self, config: Config, samples: Samples) -> None:
        self._config = config
        self._samples = samples
        self._logs = config.out / "logs"
        self._began = time.monotonic()

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:5.0f} s  {text}", flush=True)

    def _note(self, stack: str, figures: Figures) -> None:
        self._samples.add(stack, figures)
        self._say(f"{stack}: " + ", ".join(f"{name} {number(v)}" for name, v in figures.items() if ":" not in name))

    async def all(self) -> None:
        config = self._config
        names = [name for name in config.stacks if set(config.measures_of(name)) - {"scale"}]
        with load.undisturbed():
            for group in [[name] for name in names] if config.in_turn else [names] if names else []:
                await self._together(group)
            for _ in range(config.rounds if "scale" in config.measures else 0):
                self._note(OURS, await scale.measure(self._logs))

    async def _together(self, names: Sequence[str]) -> None:
        config = self._config
        async with contextlib.AsyncExitStack() as started:
            stacks = []
            for name in names:
                _require_memory()
                self._say(f"starting {name}")
                stack = running(commands.recipe(name, config), self._logs, config.start_seconds)
                stacks.append(await started.enter_async_context(stack))
                with_pictures = not {"picture", "interference"}.isdisjoint(config.measures_of(name))
                await serving.warm_up(stacks[-1], with_pictures)
            await self._note_idle(stacks)
            for round_ in range(config.rounds):
                # Each round starts with another stack, so that none always follows the same one.
                first = round_ % len(stacks)
                await self._round(stacks[first:] + stacks[:first])
            # The rest needs only ours, and the memory that the others hold.
            for other in (stack for stack in stacks if stack.name != OURS):
                other.stop()
            for ours in (stack for stack in stacks if stack.name == OURS):
                await self._ours_alone(ours)

    async def _note_idle(self, stacks: Sequence[Stack]) -> None:
        """What an idle stack uses is taken from the one that is being measured, so the report shows it."""
        await asyncio.sleep(1)
        idle = await asyncio.gather(*(processes.busy_cores(s.children.values(), _IDLE_SECONDS) for s in stacks))
        for stack, cores in zip(stacks, idle, strict=True):
            stack.idle_cores = cores
            self._note(stack.name, {"idle_cores": cores})

    async def _round(self, stacks: Sequence[Stack]) -> None:
        for name, measure in _INTERLEAVED.items():
            for stack in stacks:
                if name in self._config.measures_of(stack.name):
                    _require_memory()
                    self._note(stack.name, await measure(stack))
                    await stack.settle()

    async def _ours_alone(self, stack: Stack) -> None:
        for _ in range(self._config.rounds if "agreement" in self._config.measures else 0):
            self._note(agreement.THEIRS, await agreement.theirs(stack))
            self._note(agreement.OURS, await agreement.ours(stack))
        if "admission" in self._config.measures:
            async for figures in admission.rounds(stack, self._config.rounds):
                self._note(OURS, figures)
