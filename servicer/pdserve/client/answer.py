"""A whole answer, put together from its events."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pdserve.contract import deltas
from pdserve_proto.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class Answer:
    prompt: pb.PromptInfo
    choices: Sequence[pb.ChoiceDelta]
    """Each choice's deltas, joined."""
    summary: pb.Summary

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text

    @property
    def tool_calls(self) -> Sequence[pb.ToolCall]:
        """The calls of the first choice. Their `arguments` are JSON text."""
        return self.choices[0].tool_calls

    @property
    def message(self) -> pb.Message:
        """The first choice as a message for the next request. Beside calls it keeps the reasoning that led to them."""
        if not self.tool_calls:
            return pb.Message(role="assistant", parts=[pb.Part(text=self.text)])
        parts, reasoning = [pb.Part(text=self.text)] * bool(self.text), self.choices[0].reasoning or None
        return pb.Message(role="assistant", parts=parts, tool_calls=self.tool_calls, reasoning=reasoning)

    @classmethod
    def from_events(cls, events: Sequence[pb.GenerateResponse]) -> Self:
        choices: dict[int, list[pb.ChoiceDelta]] = {}
        for event in events:
            if event.HasField("delta"):
                choices.setdefault(event.delta.index, []).append(event.delta)
        return cls(events[0].prompt, [deltas.join(choices[i]) for i in sorted(choices)], events[-1].summary)
