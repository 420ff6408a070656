"""Judges tokens against a single engine's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

# Where the single engine's two best logprobs are this close, rounding alone may pick either token.
TIE_EPSILON = 1e-3


@dataclass(frozen=True)
class Expected:
    """A single engine's tokens, and at each the gap between its two best logprobs."""

    token_ids: Sequence[int]
    gaps: Sequence[float]

    @staticmethod
    def body(body: Mapping[str, Any]) -> dict[str, Any]:
        """The request to send to the single engine."""
        logprobs = {"logprobs": True, "top_logprobs": 2} if "messages" in body else {"logprobs": 2}
        return {**body, **logprobs, "return_token_ids": True, "stream": False}

    @classmethod
    def from_choice(cls, choice: Mapping[str, Any]) -> "Expected":
        logprobs = choice["logprobs"]
        if "content" in logprobs:
            rows = [[entry["logprob"] for entry in at["top_logprobs"]] for at in logprobs["content"]]
        else:
            rows = [list(at.values()) for at in logprobs["top_logprobs"]]
        return cls(choice["token_ids"], [abs(row[0] - row[1]) if len(row) > 1 else float("inf") for row in rows])

    def judge(self, token_ids: Sequence[int], tie: float = TIE_EPSILON) -> Literal["same", "tie", "wrong"]:
        for ours, theirs, gap in zip(token_ids, self.token_ids, self.gaps, strict=False):
            if ours != theirs:
                return "tie" if gap <= tie else "wrong"
        return "same" if len(token_ids) == len(self.token_ids) else "wrong"
