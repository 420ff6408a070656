"""Stands between a streaming parser and the caller, since what has been streamed cannot be taken back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdserve_engine.text.pipeline import Parsed, ToolCallPiece

_JSON = json.JSONDecoder()
# Looking into a gap reads the whole text again, so a parser that skips much must not make that quadratic.
_MOST_GAPS = 16


@dataclass
class _ToolCall:
    pieces: list[ToolCallPiece] = field(default_factory=list)
    """The pieces of the call that have not been sent to the caller."""
    sent: bool = False
    arguments: str = ""
    complete: bool = False
    """Whether the call's arguments are a whole JSON object."""

    def add(self, piece: ToolCallPiece) -> None:
        """Adds a piece, cut at the arguments' end. Some parsers go on with whatever the model wrote after it."""
        if self.complete:
            piece = replace(piece, arguments="")
        before = len(self.arguments)
        self.arguments += piece.arguments
        if "}" in piece.arguments and (end := _object_end(self.arguments)):
            self.complete, self.arguments = True, self.arguments[:end]
            piece = replace(piece, arguments=self.arguments[before:])
        if piece.id or piece.name or piece.arguments:
            self.pieces.append(piece)

    def joined(self) -> ToolCallPiece:
        call_id = next((piece.id for piece in self.pieces if piece.id), "")
        name = next((piece.name for piece in self.pieces if piece.name), "")
        return ToolCallPiece(self.pieces[0].index, call_id, name, self.arguments)


def _object_end(text: str) -> int:
    """Where the JSON object that begins the text ends, or 0 if the text does not begin with a whole one."""
    start = len(text) - len(text.lstrip())
    try:
        return _JSON.raw_decode(text, start)[1] if text.startswith("{", start) else 0
    except (ValueError, RecursionError):
        return 0


def _after(sent: str, whole: str) -> str | None:
    """What `whole` has beyond `sent`, or None if they disagree. Parsers strip a whole text, and not a stream."""
    if whole.startswith(sent):
        return whole[len(sent) :]
    if not (whole := whole.lstrip()).startswith(words := sent.strip()):
        return None
    return whole[len(words) :].lstrip() if sent[-1].isspace() else whole[len(words) :]


class ParserStream:
    """One choice's stream.

    A call is held back until it names one of the request's tools and has arguments. Until then it may be plain JSON
    that has a `name`. If those arguments spell the name, the parser may have taken it from there, so the call waits
    for the whole reading. Later calls wait behind it.
    """

    def __init__(self, is_tool: Callable[[str], bool], read_whole: Callable[[], Parsed]) -> None:
        """`read_whole` parses all the text so far with the parser that does not stream."""
        self._is_tool = is_tool
        self._read_whole = read_whole
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, _ToolCall] = {}
        self._kept: list[str] = []
        """The text that the parser has been given since it last returned anything."""
        self._gaps = 0
        self.cut_short = False
        """Whether the choice has ended with a call that was sent in part."""

    def add(self, given: str, parsed: Parsed) -> Parsed:
        """Takes what the parser made of the text that it was `given`, and returns what may be sent now."""
        if not (parsed.text or parsed.reasoning or parsed.tool_calls):
            self._kept.append(given)
            return parsed
        kept, self._kept = sum(map(len, self._kept)), []
        if parsed.tool_calls:
            parsed = replace(parsed, tool_calls=self._ready(parsed.tool_calls))
        elif kept and not parsed.reasoning and parsed.text.strip() and len(parsed.text) < kept + len(given):
            parsed = self._with_skipped_text(parsed)
        self._text.append(parsed.text)
        self._reasoning.append(parsed.reasoning)
        return parsed

    def _ready(self, pieces: Sequence[ToolCallPiece]) -> list[ToolCallPiece]:
        for piece in pieces:
            self._calls.setdefault(piece.index, _ToolCall()).add(piece)
        ready: list[ToolCallPiece] = []
        for call in self._calls.values():
            if not call.sent:
                joined = call.joined()
                if not (call.arguments and self._is_tool(joined.name)) or f'"{joined.name}"' in call.arguments:
                    break
                call.pieces, call.sent = [joined], True
            ready, call.pieces = ready + call.pieces, []
        return ready

    def _with_skipped_text(self, parsed: Parsed) -> Parsed:
        """Restores text that the parser skipped because it looked like the start of a tool call."""
        self._gaps += 1
        if self._gaps > _MOST_GAPS or any(call.sent for call in self._calls.values()):
            return parsed
        text = self._unsent(self._read_whole()).text
        return Parsed(text) if text.endswith(parsed.text) else parsed

    def rest(self) -> Parsed:
        """What the caller still lacks once the choice has ended."""
        whole = self._read_whole()
        sent = [(index, call) for index, call in self._calls.items() if call.sent]
        pieces = [
            ToolCallPiece(index, arguments=more)
            for (index, call), read in zip(sent, whole.tool_calls, strict=False)
            if not call.complete and (more := _after(call.arguments, read.arguments))
        ]
        # One broken call makes all of them text by the whole reading. Only what the parser kept back is new then.
        broken = len(whole.tool_calls) < len(sent)
        words = Parsed("".join(self._kept).strip()) if broken else self._unsent(whole)
        self.cut_short = broken and not all(call.complete for _, call in sent)
        later = whole.tool_calls[len(sent) :]
        if broken or not (later or words.text):  # Nothing else stands for the calls that were held back.
            later = [call.joined() for call in self._calls.values() if call.complete and not call.sent]
        first = max((index + 1 for index, _ in sent), default=0)
        pieces += [replace(call, index=index) for index, call in enumerate(later, first)]
        return replace(words, tool_calls=pieces)

    def _unsent(self, whole: Parsed) -> Parsed:
        sent_text, sent_reasoning = "".join(self._text), "".join(self._reasoning)
        text, reasoning = _after(sent_text, whole.text), _after(sent_reasoning, whole.reasoning)
        if text is None or reasoning is None:  # The two readings may have sorted the same words differently.
            text, reasoning = _after(sent_reasoning + sent_text, whole.reasoning + whole.text) or "", ""
        return Parsed(text if text.strip() else "", reasoning if reasoning.strip() else "")
