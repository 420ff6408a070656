"""Turns one choice's tokens into what the caller reads.

It works one token at a time, so its output depends neither on how the engine chunked the tokens nor on where a
request was resumed.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from pdserve_engine.text.stops import StopFinder
from pdserve_engine.types import Candidate, Output, Plan, Row

Finish = Literal["stop", "length", "tool_calls", "repetition"]

_CHARACTER_BYTES = 4
_REPEATED: tuple[Finish, str] = ("repetition", "repetition_detected")


class ToolCallPiece(Struct, frozen=True):
    """More of the tool call at this index."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class Parsed(Struct, frozen=True):
    """New text, sorted by a parser into answer, reasoning and tool calls."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCallPiece] = ()


class Logprobs(Struct, frozen=True):
    """One position's candidates, with the text of each."""

    row: Row
    texts: Sequence[str]


class Delta(Struct):
    """What some new tokens add to a choice."""

    token_ids: Sequence[int] = ()
    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCallPiece] = ()
    logprobs: Sequence[Logprobs] = ()
    finish: Finish | None = None
    stop_reason: str | int | None = None


class Detokenizer(Protocol):
    """Turns one choice's tokens into text, in order."""

    def step(self, token_id: int) -> str:
        """The whole characters that this token adds."""

    def spell(self, token_ids: Sequence[int], context: Sequence[int]) -> list[str]:
        """The text of each token, were it to follow `context`."""


class Parser(Protocol):
    """Splits text into reasoning, answer and tool calls."""

    reports_tool_calls: bool
    """Whether a stop after a tool call is reported as "tool_calls"."""

    def feed(self, text: str, token_id: int, finished: bool) -> Parsed: ...

    def reasoning_tokens(self, token_ids: Sequence[int]) -> int | None: ...


class Pipeline:
    """One choice's detokenizing, stop strings, parsing and logprobs."""

    def __init__(self, plan: Plan, detokenizer: Detokenizer, parser: Parser | None = None) -> None:
        self.token_ids: list[int] = []
        self._plan = plan
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = StopFinder(plan.stop, plan.include_stop) if plan.stop else None
        self._called_tool = False

    def feed(self, output: Output) -> Delta:
        """Turns new tokens into a delta. Tokens after the one that finishes the choice are dropped."""
        delta = Delta()
        before = len(self.token_ids)
        for position, token_id in enumerate(output.token_ids, 1):
            if output.stopped and position == len(output.token_ids):
                delta.finish, delta.stop_reason = _REPEATED if output.repeated else ("stop", output.stop_token_id)
            self._step(token_id, delta)
            if delta.finish:
                break
        delta.token_ids = self.token_ids[before:]
        if self._plan.echo_only:
            # The engine has to sample one token, which is no part of the reply or of its usage.
            delta.text, delta.token_ids, self.token_ids = "", [], []
        elif self._plan.logprobs is not None:
            delta.logprobs = list(self._logprobs(self.token_ids, before, output.rows))
        return delta

    def catch_up(self, token_id: int) -> bool:
        """Takes a token that the caller already has. Returns whether the choice is still open."""
        delta = Delta()
        self._step(token_id, delta)
        return delta.finish is None

    def prompt_logprobs(self, token_ids: Sequence[int], rows: Sequence[Row]) -> Iterator[Logprobs]:
        return self._logprobs(token_ids, 0, [(), *rows])

    def reasoning_tokens(self) -> int | None:
        return self._parser.reasoning_tokens(self.token_ids) if self._parser else None

    def _step(self, token_id: int, delta: Delta) -> None:
        plan = self._plan
        self.token_ids.append(token_id)
        count = len(self.token_ids)
        text = "" if delta.finish == "stop" and not plan.include_stop else self._detokenizer.step(token_id)
        if count >= plan.max_tokens and not delta.finish:
            delta.finish = "length"
        if self._stops:
            text, stop = self._stops.feed(text, active=count > plan.min_tokens)
            if stop is not None:
                delta.finish, delta.stop_reason = "stop", stop
            elif delta.finish:
                text += self._stops.flush()
        if self._parser:
            text = self._parse(self._parser, text, token_id, delta)
        delta.text += text

    def _parse(self, parser: Parser, text: str, token_id: int, delta: Delta) -> str:
        parsed = parser.feed(text, token_id, delta.finish is not None)
        delta.reasoning += parsed.reasoning
        if parsed.tool_calls:
            self._called_tool = True
            delta.tool_calls = [*delta.tool_calls, *parsed.tool_calls]
        if delta.finish == "stop" and self._called_tool and parser.reports_tool_calls:
            delta.finish = "tool_calls"
        return parsed.text

    def _logprobs(self, token_ids: Sequence[int], start: int, rows: Sequence[Row]) -> Iterator[Logprobs]:
        for offset, position in enumerate(range(start, len(token_ids))):
            # A token with no row keeps its place, so that entries stay aligned with tokens.
            row = (rows[offset] if offset < len(rows) else ()) or [Candidate(token_ids[position], None, 0)]
            context = token_ids[max(0, position - _CHARACTER_BYTES) : position]
            yield Logprobs(row, self._detokenizer.spell([c.token_id for c in row], context))
