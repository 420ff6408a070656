"""Times a worker's prompts and steps as it serves, so that nothing has to be tuned for a model or a GPU."""

import statistics
from collections.abc import Sequence
from typing import Protocol

from pdserve.contract.load import Work
from pdserve_proto.v1 import worker_pb2 as wb

_FOLLOW = 0.3
# Prompts that share a step cannot be timed apart, so they are timed together, as a spell. A spell ends when the engine
# has no prompt left, or once it has this many seconds and prompts.
_SPELL_SECONDS, _SPELL_PROMPTS = 2, 4
_STEPS_SECONDS, _FEWEST_STEPS = 0.2, 8
# The time of a prompt with fewer new tokens than this says little of a token's.
_TELLING_TOKENS = 256
# Zero would mean that a figure has not been measured.
_NEXT_TO_NOTHING = 1e-9


class Generating(Protocol):
    generated: int


def _followed(mean: Sequence[float] | None, seen: Sequence[float]) -> list[float]:
    return [old + (new - old) * _FOLLOW for old, new in zip(mean or seen, seen, strict=True)]


class _Curve:
    """Recent seconds against a size. Each power of two has its own mean, so that a rare size is not forgotten."""

    def __init__(self) -> None:
        self._means: dict[int, list[float]] = {}

    def add(self, size: float, seconds: float) -> None:
        key = int(size).bit_length()
        self._means[key] = _followed(self._means.get(key), (size, seconds))

    def points(self) -> list[tuple[float, float]]:
        """The means, sorted by size. Less work never takes longer, so no time exceeds the next size's."""
        points: list[tuple[float, float]] = []
        for size, seconds in sorted(self._means.values(), reverse=True):
            points.append((size, min(seconds, points[-1][1]) if points else seconds))
        return points[::-1]


class Meter:
    def __init__(self, ranks: int, now: float) -> None:
        self.fetching = 0
        """How many calls are getting their media's files."""
        self._ranks = ranks
        self._prompts, self._steps = _Curve(), _Curve()
        self._with_media: list[float] | None = None
        """The mean tokens, new items and seconds of recent prompts with media."""
        self._handoff: list[float] | None = None
        self._render: list[float] | None = None
        self._in_engine = self._most_in_engine = 0
        self._spell, self._spell_since = Work(), now
        self._streams: set[Generating] = set()
        self._at = now
        # These three count only the time in which the engine has streams and no prompt.
        self._stream_seconds = self._stepping_seconds = 0.0
        self._tokens = 0
        self._counted = 0
        """The running streams' tokens when they were last counted."""

    def _advance(self, now: float) -> None:
        seconds, self._at = now - self._at, now
        counted, self._counted = self._counted, sum(stream.generated for stream in self._streams)
        if self._streams and not self._in_engine:
            self._tokens += self._counted - counted
            self._stepping_seconds += seconds
            self._stream_seconds += seconds * len(self._streams)

    def begin_prompt(self, now: float) -> None:
        self._advance(now)
        if not self._in_engine:
            self._spell, self._spell_since, self._most_in_engine = Work(), now, 0
        self._in_engine += 1
        self._most_in_engine = max(self._most_in_engine, self._in_engine)

    def end_prompt(self, done: Work | None, now: float) -> None:
        """`done` is None if the prompt cannot be timed, as when it was cancelled. That spoils the spell's timing."""
        self._advance(now)
        self._in_engine -= 1
        spell, seconds = self._spell + (done or Work()), now - self._spell_since
        if done and self._in_engine and (seconds < _SPELL_SECONDS or spell.prompts < _SPELL_PROMPTS):
            self._spell = spell
            return
        self._spell, self._spell_since = Work(), now
        if not done:
            return
        tokens, each = spell.tokens / spell.prompts, seconds * min(self._ranks, self._most_in_engine) / spell.prompts
        if spell.media:
            self._with_media = _followed(self._with_media, (tokens, spell.media / spell.prompts, each))
        else:
            self._prompts.add(tokens, each)

    def rendered(self, new_items: int, seconds: float) -> None:
        if new_items:
            self._render = _followed(self._render, [seconds / new_items])

    def loaded(self, seconds: float) -> None:
        if not self._in_engine:
            self._handoff = _followed(self._handoff, [seconds])

    def begin_stream(self, stream: Generating, now: float) -> None:
        self._time_steps(now)
        self._streams.add(stream)
        self._counted += stream.generated

    def end_stream(self, stream: Generating, now: float) -> None:
        if stream in self._streams:
            self._time_steps(now)
            self._streams.remove(stream)
            self._counted -= stream.generated

    def _time_steps(self, now: float) -> None:
        self._advance(now)
        if self._stepping_seconds < _STEPS_SECONDS:
            return
        streams = self._stream_seconds / self._stepping_seconds
        if self._tokens >= _FEWEST_STEPS * streams:
            self._steps.add(max(1, streams / self._ranks), self._stream_seconds / self._tokens)
            self._stream_seconds = self._stepping_seconds = self._tokens = 0

    def speeds(self, now: float) -> wb.Speeds:
        self._time_steps(now)
        figures = self._prompt_figures() | self._step_figures()
        for name, mean in (("handoff_seconds", self._handoff), ("render_seconds", self._render)):
            figures |= {name: mean[0]} if mean else {}
        return wb.Speeds(**{name: max(_NEXT_TO_NOTHING, value) for name, value in figures.items()})

    def _prompt_figures(self) -> dict[str, float]:
        points = self._prompts.points()
        short = [seconds for tokens, seconds in points if tokens < _TELLING_TOKENS]
        long = points[len(short) :]
        if not long and self._with_media:  # The items' time cannot yet be told from their tokens'.
            long = [(self._with_media[0], self._with_media[2])]
        fixed = min(short, default=0.0)
        if not long:
            return {"prompt_seconds": fixed} if short else {}
        each = max(0.0, sum(seconds - fixed for _, seconds in long) / max(1, sum(tokens for tokens, _ in long)))
        figures = {"prompt_seconds": fixed, "prompt_token_seconds": each}
        if self._with_media:
            tokens, items, seconds = self._with_media
            figures["media_seconds"] = (seconds - fixed - tokens * each) / items
        return figures

    def _step_figures(self) -> dict[str, float]:
        points = self._steps.points()
        if len(points) < 2:
            return {"step_seconds": points[0][1], "step_sequence_seconds": 0} if points else {}
        each, fixed = statistics.linear_regression(*zip(*points, strict=True))
        return {"step_seconds": max(fixed, points[0][1] / 2), "step_sequence_seconds": each}
