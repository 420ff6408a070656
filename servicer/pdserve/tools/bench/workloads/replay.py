"""Turns a trace into requests: fits them to the model's context, and writes their prompts."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from pdserve.tools.bench.targets.target import Api, Body
from pdserve.tools.bench.workloads.synthetic import words
from pdserve.tools.bench.workloads.trace import BLOCK_TOKENS, Entry
from pdserve_engine.errors import SetupError

TooLong = Literal["refuse", "cut", "skip"]

# With no tokenizer, what the server adds to a prompt can only be allowed for: a chat template, or special tokens.
_ADDED_TOKENS = {"chat": 128, "completions": 8}


@dataclass(frozen=True, kw_only=True)
class Replay:
    path: Path
    entries: Sequence[Entry]
    context_tokens: int | None = None
    too_long: TooLong = "refuse"
    too_long_requests: int = 0
    """How many requests `fitted` has cut or skipped."""

    def fitted(self, context_tokens: int | None, api: Api) -> "Replay":
        """Refuses, cuts or skips the requests that the context cannot hold. If it is not known, all are kept."""
        if context_tokens is None:
            if self.too_long != "refuse":
                raise SetupError(f"--too-long {self.too_long} needs --context-tokens, since the endpoint states none")
            return self
        room = context_tokens - _ADDED_TOKENS[api]
        if room < 2:
            raise SetupError(f"a context of {context_tokens} tokens holds no request: raise --context-tokens")
        fitting = [entry for entry in self.entries if entry.input_length + entry.output_length <= room]
        over = len(self.entries) - len(fitting)
        if over and self.too_long == "refuse":
            raise SetupError(
                f"{over} of the trace's {len(self.entries)} requests do not fit in a context of {context_tokens} "
                "tokens: pass --too-long cut or --too-long skip"
            )
        entries = [_cut(entry, room) for entry in self.entries] if self.too_long == "cut" else fitting
        if not entries:
            raise SetupError(f"no request of the trace fits in {context_tokens} tokens: pass --too-long cut")
        return replace(self, entries=entries, context_tokens=context_tokens, too_long_requests=over)

    def prompts(self, api: Api, rng: random.Random) -> Iterator[Body]:
        """Yields the trace's prompts without end. Each pass has other words, so it finds nothing cached."""
        while True:
            salt = rng.getrandbits(64)
            for number, entry in enumerate(self.entries):
                text = _text(entry, salt, number)
                prompt: Body = {"messages": [{"role": "user", "content": text}]} if api == "chat" else {"prompt": text}
                yield prompt | {"max_tokens": entry.output_length}

    def seconds(self, speed: float) -> list[float]:
        """When each request is due, in seconds after the first."""
        return [(entry.timestamp - self.entries[0].timestamp) / 1000 / speed for entry in self.entries]

    def described(self) -> dict[str, Any]:
        return {
            "trace": self.path.name.encode(errors="replace").decode(),
            "context_tokens": self.context_tokens,
            "too_long": self.too_long,
            "too_long_requests": self.too_long_requests,
            "output_tokens": None,
        }


def _cut(entry: Entry, room: int) -> Entry:
    """Cuts a request to `room` tokens.

    The prompt loses its end, so it keeps its shared prefix. The answer is never cut below half of the room.
    """
    output = min(entry.output_length, max(room - entry.input_length, room // 2))
    return msgspec.structs.replace(entry, input_length=min(entry.input_length, room - output), output_length=output)


def _text(entry: Entry, salt: int, number: int) -> str:
    names = itertools.chain(entry.hash_ids, [f"the end of request {number}"])
    return " ".join(
        words(min(BLOCK_TOKENS, entry.input_length - start), random.Random(f"{salt} {name}"))
        for start, name in zip(range(0, entry.input_length, BLOCK_TOKENS), names, strict=False)
    )
