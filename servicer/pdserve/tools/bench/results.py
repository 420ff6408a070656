"""The results format. Within a version, fields are only ever added, and readers skip those they do not know."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pdserve.runtime import text
from pdserve_engine.errors import SetupError

FORMAT = "pdserve-bench"
VERSION = 1

Count = Annotated[int, Meta(ge=0, le=2**53)]
NonNegative = Annotated[float, Meta(ge=0, le=1e15)]


class Spread(Struct, frozen=True, kw_only=True):
    """A latency's distribution, in milliseconds."""

    samples: Count
    mean: NonNegative
    p50: NonNegative
    p90: NonNegative
    p99: NonNegative
    max: NonNegative


class Limits(Struct, frozen=True, kw_only=True):
    """The latency limits of goodput. A request counts towards it if it keeps to every limit that is set."""

    first_token_ms: NonNegative | None = None
    per_token_ms: NonNegative | None = None
    request_ms: NonNegative | None = None


class Failure(Struct, frozen=True, kw_only=True):
    """The requests of a step that failed for one cause."""

    cause: str
    count: Count
    example: str


class Turns(Struct, frozen=True, kw_only=True):
    """The times to the first token in a step's conversations, by turn."""

    conversations: Count
    first_turn_ms: Spread | None
    later_turns_ms: Spread | None
    each_turn_ms: list[Spread | None]


class Level(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One step of a sweep. Tokens and times are those of the requests that succeeded."""

    concurrency: Count | None
    rate: NonNegative | None
    requests: Count
    failed: Count
    failures: list[Failure]
    seconds: NonNegative
    prompt_tokens: Count
    cached_tokens: Count
    output_tokens: Count
    requests_per_second: NonNegative
    output_tokens_per_second: NonNegative
    good_requests_per_second: NonNegative | None
    first_token_ms: Spread | None
    second_token_ms: Spread | None
    between_tokens_ms: Spread | None
    per_token_ms: Spread | None
    request_ms: Spread | None
    generator_cores: NonNegative
    turns: Turns | None = None
    """A step with no conversations is stored without this field, so an older file is written again unchanged."""
    speed: NonNegative | None = None
    """How many times as fast as its own pace a trace was replayed. Other workloads have no speed."""


class Results(Struct, frozen=True, kw_only=True):
    """One run, as `--json` writes it."""

    format: str = FORMAT
    version: int = VERSION
    pdserve_version: str
    started: str
    endpoint: str
    protocol: str
    api: str
    model: str
    seed: int
    workload: dict[str, Any]
    goodput_limits: Limits | None
    max_failure_rate: NonNegative
    warm_up: Level | None
    levels: Annotated[list[Level], Meta(min_length=1)]

    @property
    def all_levels(self) -> list[Level]:
        return [self.warm_up, *self.levels] if self.warm_up else self.levels

    @property
    def failure_rate(self) -> float:
        return sum(level.failed for level in self.all_levels) / max(1, sum(x.requests for x in self.all_levels))

    @property
    def passed(self) -> bool:
        return self.failure_rate <= self.max_failure_rate


def encode(results: Results) -> bytes:
    return msgspec.json.format(msgspec.json.encode(results)) + b"\n"


def read(path: Path) -> Results:
    try:
        document = msgspec.json.decode(text.read(path))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise SetupError(f"{path} does not hold the results of `pdserve bench --json`")
        if (version := document.get("version")) != VERSION:
            found = text.line(repr(version))[:20]
            raise SetupError(f"{path} has results format {found}, and this pdserve reads format {VERSION}")
        return msgspec.convert(document, Results, strict=False)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"cannot read results from {path}: {text.line(str(error))}") from None
