"""vLLM's reasoning and tool parsers, in the shape that the text pipeline takes.

Each can read a whole text or a stream. Where the two readings disagree, the whole text's counts.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from vllm.tool_parsers.utils import find_tool_name

from pdserve_engine.envelope import digest
from pdserve_engine.text.parser_stream import ParserStream
from pdserve_engine.text.pipeline import Parsed, ToolCallPiece

logger = logging.getLogger(__name__)

_RANDOM_CALL_ID = "chatcmpl-tool-"


@functools.cache
def _without(kind: type, part: Literal["reasoning", "tool"]) -> type:
    return type(kind.__name__, (kind,), {f"{part}_parser_cls": None})


@dataclass(frozen=True)
class ParserInputs:
    """What the parsers of one prompt's choices are made from."""

    kind: type
    """vLLM's class for the worker's parser flags."""
    build: Callable[[type], Any]
    request: Any
    prompt_token_ids: list[int]


class WholeParser:
    """Keeps one choice's text until it has ended, and then reads all of it."""

    def __init__(self, inputs: ParserInputs, call_id_seed: str) -> None:
        self._inputs = inputs
        self._request = inputs.request
        self._call_id_seed = call_id_seed
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._counter: Any = None
        """The parser that has seen the choice's tokens."""
        # OpenAI reports a plain stop when the caller named the tool.
        self.reports_tool_calls = isinstance(inputs.request.tool_choice, str | None)

    def feed(self, text: str, token_id: int, finished: bool) -> Parsed:
        self._texts.append(text)
        self._token_ids.append(token_id)
        if not finished:
            return Parsed()
        self._counter = self._inputs.build(self._inputs.kind)
        return self._read_whole(self._counter)

    def reasoning_tokens(self, token_ids: Sequence[int]) -> int | None:
        if self._counter.reasoning_parser is None:
            return None
        return int(self._counter.count_reasoning_tokens(tuple(token_ids)))

    def _read_whole(self, parser: Any) -> Parsed:
        inputs, text = self._inputs, "".join(self._texts)

        def parse(parser: Any) -> Any:
            parser.set_prompt_token_ids(inputs.prompt_token_ids)
            return parser.parse(text, self._request, enable_auto_tools=True, model_output_token_ids=self._token_ids)

        try:
            reasoning, content, calls = parse(parser)
            # Many parsers look only at the answer. Where that continues a turn whose reasoning is over, they take it
            # for reasoning that has yet to end.
            unmarked = reasoning and not content and text.lstrip().startswith(reasoning.strip())
            if unmarked and parser.is_reasoning_end(inputs.prompt_token_ids):
                reasoning, content, calls = parse(inputs.build(_without(inputs.kind, "reasoning")))
        except Exception:
            logger.warning("the tool parser failed, so its calls stay text", exc_info=True)
            reasoning, content, calls = parse(inputs.build(_without(inputs.kind, "tool")))
        pieces = [
            self._piece(index, call.id or _RANDOM_CALL_ID, call)
            for index, call in enumerate(calls or ())
            if self._may_call(index)
        ]
        return Parsed(content or "", (self._request.include_reasoning and reasoning) or "", pieces)

    def _may_call(self, index: int) -> bool:
        """Whether the request allows the call at this index. gpt-oss's parser finds calls whatever it allows."""
        return self._request.tool_choice != "none" and not (index and self._request.parallel_tool_calls is False)

    def _piece(self, index: int, call_id: str, function: Any) -> ToolCallPiece:
        if call_id.startswith(_RANDOM_CALL_ID):  # Any other form of id means something to the model.
            call_id = _RANDOM_CALL_ID + digest(f"{self._call_id_seed} {index}".encode())[:16]
        name, arguments = (function.name or "", function.arguments or "") if function else ("", "")
        return ToolCallPiece(index, call_id, name, arguments)


class StreamParser(WholeParser):
    """Reads one choice's text as it comes. At the end, it adds what only the whole text's reading has."""

    def __init__(self, inputs: ParserInputs, call_id_seed: str) -> None:
        super().__init__(inputs, call_id_seed)
        self._counter = inputs.build(inputs.kind)
        self._failed = False
        self._stream = ParserStream(
            functools.partial(find_tool_name, self._request.tools), lambda: self._read_whole(inputs.build(inputs.kind))
        )

    def feed(self, text: str, token_id: int, finished: bool) -> Parsed:
        self._texts.append(text)
        self._token_ids.append(token_id)
        parsed = self._stream.add(text, self._read_more(text, token_id, finished))
        if not finished:
            return parsed
        rest = self._stream.rest()
        self.reports_tool_calls &= not self._stream.cut_short
        return Parsed(
            parsed.text + rest.text, parsed.reasoning + rest.reasoning, [*parsed.tool_calls, *rest.tool_calls]
        )

    def _read_more(self, text: str, token_id: int, finished: bool) -> Parsed:
        if self._failed:
            return Parsed()
        try:
            message = self._counter.parse_delta(
                text, [token_id], self._request, prompt_token_ids=self._inputs.prompt_token_ids, finished=finished
            )
        except Exception:
            logger.warning("a streaming parser failed, so the rest of its answer comes at the end", exc_info=True)
            self._failed, message = True, None
        if message is None:
            return Parsed()
        calls = [
            self._piece(call.index, call.id or "", call.function)
            for call in message.tool_calls or ()
            if self._may_call(call.index)
        ]
        return Parsed(message.content or "", message.reasoning or "", calls)
