"""The order of a run: start the stacks, warm them up, and take each measure in rounds."""

import asyncio
import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from pdserve.tools.bench import load
from pdserve.tools.bench.report import number
from scripts.compare import (
    admission,
    agreement,
    chunks,
    commands,
    footage,
    goodput,
    mixes,
    new_media,
    overload,
    processes,
    repeats,
    router_core,
    routers,
    serving,
    simulated,
    tiers,
    turns,
)
from scripts.compare.commands import Recipe
from scripts.compare.config import (
    AUTO,
    ENGINE,
    MEASURES,
    OF_PLACEMENT,
    ON_THEIR_OWN,
    OURS,
    PLAIN,
    SINGLE,
    SINGLE_TIERED,
    Config,
)
from scripts.compare.samples import Samples
from scripts.compare.serving import Figures
from scripts.compare.stack import Failed, Stack, running

T = TypeVar("T")
_Step = Callable[[Stack], Awaitable[Figures]]

_INTERLEAVED: dict[str, Sequence[_Step]] = {
    "text": [serving.text],
    "streams": [serving.streams, serving.grpc_streams],
    **{name: [kind.ask] for name, kind in new_media.KINDS.items()},
    "prepared": [kind.ask_prepared for kind in new_media.PREPARED],
    "beside-videos": [serving.beside_videos],
}
_ENGINE_FIGURES = {"text": serving.engine_text, "streams": serving.engine_streams}
_ROUTER_STEPS = (
    router_core.http_streams,
    router_core.grpc_streams,
    router_core.http_requests,
    router_core.grpc_requests,
)
_IDLE_SECONDS = 2
_LEAST_FREE_BYTES = 1 << 30


def _require_memory() -> None:
    """Fails the run if memory is short, since a stack would then be timed while it pages, or be killed."""
    if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
        raise Failed("less than 1 GiB of memory is free: pass --in-turn, or fewer --stacks")


def _rotated(stacks: Sequence[T], round_: int) -> list[T]:
    """Each round starts with another stack, so that none always follows the same one."""
    first = round_ % max(1, len(stacks))
    return [*stacks[first:], *stacks[:first]]


class Run:
    """Takes the measures that the settings ask for, and adds their figures to the samples."""

    def __init__(self, config: Config, samples: Samples) -> None:
        self._config = config
        self._samples = samples
        self._logs = config.out / "logs"

    def _say(self, text: str) -> None:
        print(f"{time.strftime('%H:%M:%S')}  {text}", flush=True)

    def _note(self, stack: str, figures: Figures) -> None:
        self._samples.add(stack, figures)
        if shown := [f"{name} {number(value)}" for name, value in figures.items() if ":" not in name]:
            self._say(f"{stack}: {', '.join(shown)}")

    def _note_engine(self, figures: Figures) -> None:
        """Notes the emulated engine's own figures, once. A real engine's are not known."""
        if self._config.paced and not any(self._samples.rounds(name, ENGINE) for name in figures):
            self._note(ENGINE, figures)

    async def all(self) -> None:
        config = self._config
        with load.undisturbed():
            for group in config.groups(MEASURES.keys() - OF_PLACEMENT - ON_THEIR_OWN):
                await Run(group, self._samples)._side_by_side()
            if "router" in config.measures:
                await self._router()
            for group in config.groups(OF_PLACEMENT):
                await Run(group, self._samples)._placement()
            for name, take in (("overload", self._overload), ("encoders", self._encoders), ("tiers", self._tiers)):
                if name in config.measures:
                    await take()
        # A simulation has an event loop of its own, so it needs another thread.
        for _ in range(config.rounds if "choosing" in config.measures else 0):
            self._note(OURS, await asyncio.to_thread(simulated.choosing))
        if config.trace:  # Every round would give the same.
            self._note(OURS, await asyncio.to_thread(simulated.on_trace, config.trace))

    def _taking(self, measure: str, stacks: Sequence[Stack]) -> list[Stack]:
        return [stack for stack in stacks if measure in self._config.measures_of(stack.name)]

    async def _start(
        self, started: contextlib.AsyncExitStack, recipe: Recipe, logs: Path, beside: Stack | None = None
    ) -> Stack:
        _require_memory()
        self._say(f"starting {recipe.name}")
        logs.mkdir(exist_ok=True)
        return await started.enter_async_context(running(recipe, logs, self._config.start_seconds, beside))

    @contextlib.asynccontextmanager
    async def _together(self, logs: Path) -> AsyncIterator[list[Stack]]:
        async with contextlib.AsyncExitStack() as started:
            stacks: dict[str, Stack] = {}
            for name in self._config.stacks:
                ours = stacks.get(OURS) if name == AUTO else None
                recipe = commands.auto(ours.recipe) if ours else commands.recipe(name, self._config)
                stacks[name] = await self._start(started, recipe, logs, ours)
            await self._note_idle(list(stacks.values()))
            yield list(stacks.values())

    async def _take(self, step: _Step, stack: Stack) -> Figures:
        _require_memory()
        figures = await step(stack)
        await stack.settle()
        return figures

    async def _rounds(self, stacks: Sequence[Stack], steps: Sequence[_Step], count: int | None = None) -> None:
        """Each step goes round all the stacks before the next, so that the figures of a ratio are close in time."""
        for round_ in range(count or self._config.rounds):
            for step in steps:
                for stack in _rotated(stacks, round_):
                    self._note(stack.name, await self._take(step, stack))

    async def _side_by_side(self) -> None:
        config = self._config
        async with self._together(self._logs) as stacks:
            for stack in stacks:
                await serving.warm_up(stack, config.measures_of(stack.name))
            # Each measure has its own rounds, so that no other's prompts or media push its own out of a cache.
            for name in turns.KINDS:
                await self._turns(name, stacks)
            for name, steps in _INTERLEAVED.items():
                if name in config.measures and name in _ENGINE_FIGURES:
                    self._note_engine(_ENGINE_FIGURES[name]())
                await self._rounds(self._taking(name, stacks), steps)
                if name in new_media.KINDS and (tokens := self._samples.median(f"{name}_prompt_tokens", OURS)):
                    self._note_engine(new_media.KINDS[name].engine(round(tokens)))
            for name in repeats.ITEMS:
                if taking := self._taking(name, stacks):
                    repeat = repeats.Repeat.of(name)
                    await self._rounds(taking, [repeat.show], 1)
                    await self._rounds(taking, [repeat.ask])
            # The remaining measures need only our stack, and the memory that the others hold.
            for other in (stack for stack in stacks if stack.name != OURS):
                other.stop()
            for ours in (stack for stack in stacks if stack.name == OURS):
                await self._ours_alone(ours)

    async def _turns(self, name: str, stacks: Sequence[Stack]) -> None:
        if not (stacks := self._taking(name, stacks)):
            return
        agent = turns.Agent.of(name)
        self._note_engine(agent.engine())
        for stack in stacks:
            _require_memory()
            await agent.show(stack)
        await self._rounds(stacks, [agent.ask])

    async def _router(self) -> None:
        self._note_engine(router_core.engine())
        async with contextlib.AsyncExitStack() as started:
            stacks = []
            for sources in (None, *filter(None, [self._config.baseline])):
                recipe = commands.scripted(router_core.STEP_MS, serving.STREAMS, sources)
                stacks.append(await self._start(started, recipe, self._logs / "scripted"))
                await serving.warm_up(stacks[-1], ["router"])
            await self._rounds(stacks, _ROUTER_STEPS)

    async def _placement(self) -> None:
        chunks.choose(self._config.out, max(chunks.SIZES))
        async with self._together(self._logs / "placement") as stacks:
            for stack in stacks:
                await mixes.warm_up(stack)
            for mix in mixes.MIXES:
                if taking := self._taking("mixes", stacks):
                    await self._mix(mix, taking)
                await self._rounds(self._taking("plan", stacks), [functools.partial(mixes.predicted, mix)], 1)
            if taking := self._taking("goodput", stacks):
                await self._goodput(taking)
            for ours in self._taking("routers", stacks):
                await self._routers(ours)

    async def _try_chunks(self, step: _Step, plain: Stack, figures: Sequence[str]) -> list[list[int]]:
        """Takes the step once at each chunk size. Ranks the sizes by each of these figures of rates."""
        tried = {}
        for size in chunks.SIZES:
            chunks.choose(self._config.out, size)
            tried[size] = await self._take(step, plain)
            self._note(PLAIN, {f"{figure}_at_{size}": tried[size][figure] for figure in figures})
        return [chunks.ranked({size: tried[size][figure] for size in tried}) for figure in figures]

    async def _mix(self, mix: mixes.Mix, stacks: Sequence[Stack]) -> None:
        self._note_engine(mixes.engine(mix))
        step = functools.partial(mixes.measure, mix)
        for plain in (stack for stack in stacks if stack.name == PLAIN):
            ((best, *_),) = await self._try_chunks(step, plain, [f"{mix.name}_per_second"])
            self._note(PLAIN, {f"{mix.name}_chunk_tokens": best})
            chunks.choose(self._config.out, best)
        await self._rounds(stacks, [step])

    async def _goodput(self, pairs: Sequence[Stack]) -> None:
        config, rates = self._config, {gap: f"goodput_{gap}_per_second" for gap in goodput.GAPS_MS}
        self._note_engine(goodput.engine())
        finals: dict[int, dict[int, list[Figures]]] = {}  # The plain servers' rounds, by limit and by chunk size.
        async with contextlib.AsyncExitStack() as started:
            limits = await self._for_goodput(started, pairs)
            for plain in (stack for stack in limits if stack.name == PLAIN):
                # The rounds have other arrivals than these.
                step = functools.partial(goodput.measure, goodput.GAPS_MS, config.rounds)
                for gap, sizes in zip(rates, await self._try_chunks(step, plain, [*rates.values()]), strict=True):
                    finals[gap] = {size: [] for size in sizes[: goodput.FINALISTS]}
            for round_ in range(config.rounds):
                for stack in _rotated(list(limits), round_):
                    step = functools.partial(goodput.measure, limits[stack], round_)
                    if stack.name == PLAIN:
                        await self._final_round(step, stack, finals)
                    else:
                        self._note(stack.name, await self._take(step, stack))
        for gap, by_size in finals.items():
            medians = {size: statistics.median(each[rates[gap]] for each in by_size[size]) for size in by_size}
            self._note(PLAIN, {f"goodput_{gap}_chunk_tokens": (best := chunks.ranked(medians)[0])})
            for figures in by_size[best]:
                self._note(PLAIN, {name: figures[name] for name in figures if name.startswith(f"goodput_{gap}_")})

    async def _final_round(self, step: _Step, plain: Stack, finals: Mapping[int, dict[int, list[Figures]]]) -> None:
        """Takes the step once at each size that is a finalist for some limit."""
        for size in sorted({size for by_size in finals.values() for size in by_size}):
            chunks.choose(self._config.out, size)
            figures = await self._take(step, plain)
            for by_size in (each for each in finals.values() if size in each):
                by_size[size].append(figures)

    async def _for_goodput(
        self, started: contextlib.AsyncExitStack, pairs: Sequence[Stack]
    ) -> Mapping[Stack, Sequence[int]]:
        """Adds workers to each pair. Returns the wider stacks, each with the limits on the gap that it is judged by."""
        logs, limits = self._logs / "placement", dict[Stack, Sequence[int]]()
        wide: dict[bool, Stack] = {}
        for pair in pairs:
            if (plain := pair.name == PLAIN) not in wide:
                recipe = commands.widened(pair.recipe, self._config, goodput.WORKERS)
                wide[plain] = await self._start(started, recipe, logs, pair)
            if pair.name != AUTO:
                limits[wide[plain]] = goodput.GAPS_MS
                continue
            for gap in goodput.GAPS_MS:  # A router under `auto` is told the limit.
                limits[await self._start(started, commands.auto(wide[plain].recipe, gap), logs, wide[plain])] = [gap]
        for stack in limits:
            await mixes.warm_up(stack)
        await self._note_idle(list(limits), "idle_cores:wide")
        return limits

    async def _routers(self, pair: Stack) -> None:
        logs = self._logs / "placement"
        async with contextlib.AsyncExitStack() as started:
            wide = await self._start(started, commands.widened(pair.recipe, self._config, goodput.WORKERS), logs, pair)
            await mixes.warm_up(wide)
            recipes = [commands.another_router(wide.recipe, f"router-{n}") for n in range(routers.ROUTERS)]
            fronts = {"one": [wide], "several": [await self._start(started, each, logs, wide) for each in recipes]}
            for burst, round_ in itertools.product(routers.BURSTS, range(self._config.rounds)):
                for name in _rotated(list(fronts), round_):
                    self._note(OURS, await routers.measure(name, fronts[name], burst, round_))

    async def _overload(self) -> None:
        config = self._config
        recipe = commands.narrow(config, overload.SEQUENCES, overload.LEASE_SECONDS)
        async with running(recipe, self._logs, config.start_seconds) as stack:
            await serving.warm_up(stack, ["overload"])
            for _ in range(config.rounds):
                self._note(OURS, await overload.measure(stack))

    async def _start_beside(
        self, started: contextlib.AsyncExitStack, recipes: Sequence[Recipe], measure: str
    ) -> list[Stack]:
        """Starts these stacks and warms them up. Each shares with the first any process that both have."""
        stacks: list[Stack] = []
        for recipe in recipes:
            stacks.append(await self._start(started, recipe, self._logs / measure, next(iter(stacks), None)))
        for stack in stacks:
            await serving.warm_up(stack, ["pages"] if measure == "encoders" else [])
        await self._note_idle(stacks, f"idle_cores:{measure}")
        return stacks

    async def _encoders(self) -> None:
        async with contextlib.AsyncExitStack() as started:
            recipes = commands.encoding(self._config, new_media.ENCODERS, new_media.COSTLY_SECONDS)
            stacks = await self._start_beside(started, recipes, "encoders")
            await new_media.COSTLY_PAGES.ask(stacks[-1])  # Every encoder's first item is slower.
            await self._rounds(stacks, [new_media.COSTLY_PAGES.ask])

    async def _tiers(self) -> None:
        config, agents = self._config, tiers.Agents.new()
        async with contextlib.AsyncExitStack() as started:
            folder = Path(started.enter_context(tempfile.TemporaryDirectory(dir=config.out))).resolve()
            recipes = commands.tiered(config, folder, tiers.CACHE_TOKENS, tiers.RAM_TOKENS)
            wanted = [each for each in recipes if (SINGLE if each.name == SINGLE_TIERED else OURS) in config.stacks]
            stacks = await self._start_beside(started, wanted, "tiers")
            self._note_engine(tiers.engine())
            await self._rounds(stacks, [agents.show], 1)
            await self._rounds(stacks, [agents.ask])
            await self._rounds([stack for stack in stacks if stack.name != SINGLE_TIERED], [tiers.unique])
            # Each round has a video of its own. One more is asked about first, to warm the restarted process up.
            stacks, videos = [s for s in stacks if s.name != OURS], [footage.video() for _ in range(config.rounds + 1)]
            for stack in stacks:
                for video in videos:
                    self._note(stack.name, await tiers.about(stack, "unseen_video", video))
                await stack.settle()
            await asyncio.gather(*(stack.restart(stack.recipe.engines[0].name) for stack in stacks))
            for round_, video in enumerate(videos):
                for stack in _rotated(stacks, round_):
                    figures = await self._take(functools.partial(tiers.about, name="seen_video", video=video), stack)
                    self._note(stack.name, figures if round_ else {})

    async def _note_idle(self, stacks: Sequence[Stack], figure: str = "idle_cores") -> None:
        """Notes the cores that each idle stack uses, since the stack that is being measured has to do without them."""
        await asyncio.sleep(1)
        idle = await asyncio.gather(*(processes.busy_cores(s.children.values(), _IDLE_SECONDS) for s in stacks))
        for stack, cores in zip(stacks, idle, strict=True):
            stack.idle_cores = cores
            self._note(stack.name, {figure: cores})

    async def _ours_alone(self, stack: Stack) -> None:
        for _ in range(self._config.rounds if "agreement" in self._config.measures else 0):
            self._note(agreement.VLLM_BENCH, await agreement.theirs(stack))
            self._note(agreement.PDSERVE_BENCH, await agreement.ours(stack))
        if "admission" in self._config.measures:
            async for figures in admission.rounds(stack, self._config.rounds):
                self._note(OURS, figures)
