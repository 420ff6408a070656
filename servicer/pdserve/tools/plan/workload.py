"""The requests that a simulation serves."""

import hashlib
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pdserve.router.scheduling.prefix_hashes import PrefixHash, PrefixHasher, PrefixHashes
from pdserve.tools.bench.workloads.trace import BLOCK_TOKENS, Entry

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True, eq=False)
class PlannedRequest:
    """A request's sizes, and what it shares with others."""

    prompt_tokens: int
    """The prompt's length, with its media's tokens."""
    output_tokens: int
    media: int
    """How many media items it has. No other request has the same ones."""
    blocks: Sequence[int]
    """A number for each whole block of the prompt."""
    hashes: PrefixHashes
    key: bytes = b""
    """Stands for a `prompt_cache_key`."""

    @classmethod
    def of(cls, entry: Entry) -> Self:
        """Makes a trace's request. The router hashes it as a completion: as text, with no ends of messages."""
        block_bytes, hasher = BLOCK_TOKENS * _BYTES_PER_TOKEN, PrefixHasher(b"", b"")
        digests = (hashlib.shake_128(str(number).encode()).digest(16) for number in entry.hash_ids)
        text = b"".join(digest * (block_bytes // len(digest)) for digest in digests)
        hasher.text(text[: entry.input_length * _BYTES_PER_TOKEN])
        hashes = hasher.done()._replace(text_bytes=entry.input_length * _BYTES_PER_TOKEN)
        whole = entry.hash_ids[: entry.input_length // BLOCK_TOKENS]
        return cls(entry.input_length, entry.output_length, 0, whole, hashes)

    @classmethod
    def unique(cls, number: int, prompt_tokens: int, output_tokens: int, media: int) -> Self:
        """Makes a request that shares nothing with one of another number."""
        blocks = range(first := number << 32, first + prompt_tokens // BLOCK_TOKENS)
        hashes = PrefixHashes([PrefixHash(number, prompt_tokens, media)], text_bytes=prompt_tokens)
        return cls(prompt_tokens, output_tokens, media, blocks, hashes)


@dataclass(frozen=True)
class Workload:
    """Requests that arrive at their `times`, or else that `callers` send one after another."""

    requests: Sequence[PlannedRequest]
    times: Sequence[float] = ()
    callers: int = 0
    is_mix: bool = False
    """Whether the requests share nothing, so that more of their kind can be made up."""

    @classmethod
    def replaying(cls, entries: Sequence[Entry], speed: float) -> Self:
        return cls(
            [PlannedRequest.of(entry) for entry in entries], [entry.timestamp / 1000 / speed for entry in entries]
        )

    @classmethod
    def at_rate(cls, requests: Sequence[PlannedRequest], rate: float) -> Self:
        """Poisson arrivals, the same on every run."""
        rng = random.Random(0)
        return cls(requests, list(itertools.accumulate(rng.expovariate(rate) for _ in requests)), is_mix=True)

    @property
    def rate(self) -> float | None:
        """The mean arrivals per second, unless callers set the pace or all arrive at once."""
        span = self.times[-1] - self.times[0] if self.times else 0
        return (len(self.requests) - 1) / span if span else None

    def sample(self, rate: float, count: int) -> "Workload":
        """A workload of `count` requests at this mean rate. A trace gives its first ones, with their bursts."""
        if self.is_mix:
            kinds = enumerate(itertools.islice(itertools.cycle(self.requests), count))
            made = [PlannedRequest.unique(n, each.prompt_tokens, each.output_tokens, each.media) for n, each in kinds]
            return self.at_rate(made, rate)
        first = Workload(self.requests[:count], self.times[:count])
        if not first.rate:
            return self.at_rate(first.requests, rate)
        return Workload(first.requests, [(time - first.times[0]) * first.rate / rate for time in first.times])
