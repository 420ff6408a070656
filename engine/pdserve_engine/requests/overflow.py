"""The refusal of a prompt that does not fit the context. Agents know it by vLLM's words, and then compact."""

import re
from typing import NamedTuple

from pdserve_engine.errors import Kind, ServeError, invalid

_WORDING = re.compile(
    r"This model's maximum context length is (\d+) tokens\. "
    r"(?:However, your prompt contains (?:at least )?(\d+) input)?"
)


class Overflow(NamedTuple):
    """A prompt's length, or a lower bound on it, and the context that it does not fit."""

    tokens: int
    context: int

    def refusal(self, exact: bool = True) -> ServeError:
        return invalid(
            f"This model's maximum context length is {self.context} tokens. However, your prompt contains "
            f"{'' if exact else 'at least '}{self.tokens} input tokens, which leaves no room for an answer. "
            "Please reduce the length of the input prompt.",
            "input_tokens",
        )

    @classmethod
    def of(cls, error: ServeError) -> "Overflow | None":
        """Reads our refusal or vLLM's, which counts no tokens if the text alone is far too long."""
        if error.kind is not Kind.INVALID_REQUEST or not (found := _WORDING.match(error.message)):
            return None
        return cls(int(found[2] or int(found[1]) + 1), int(found[1]))
