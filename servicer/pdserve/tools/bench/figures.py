"""Turns the records of requests into figures. docs/bench.md defines each figure."""

import itertools
import statistics
from collections.abc import Iterable, Sequence

from pdserve.tools.bench.results import Failure, Level, Limits, Spread, Turns
from pdserve.tools.bench.targets.target import BenchRecord


def spread(seconds: Iterable[float | None]) -> Spread | None:
    """Sums up latencies in milliseconds. Percentiles are interpolated between the two nearest samples."""
    samples = [1000 * value for value in seconds if value is not None]
    if not samples:
        return None
    # Before Python 3.13, `quantiles` refuses a single sample.
    cuts = statistics.quantiles(samples, n=100, method="inclusive") if len(samples) > 1 else samples * 99
    found = {"mean": statistics.fmean(samples), "p50": cuts[49], "p90": cuts[89], "p99": cuts[98], "max": max(samples)}
    return Spread(samples=len(samples), **{name: round(value, 4) for name, value in found.items()})


def first_token(record: BenchRecord) -> float | None:
    return record.chunks[0] - record.sent if record.chunks else None


def second_token(record: BenchRecord) -> float | None:
    """The seconds until the second chunk, or until the first if the whole answer came in it."""
    return record.chunks[:2][-1] - record.sent if record.chunks and record.output_tokens > 1 else None


def per_token(record: BenchRecord) -> float | None:
    if not record.chunks or record.output_tokens < 2:
        return None
    return (record.chunks[-1] - record.chunks[0]) / (record.output_tokens - 1)


def _within(record: BenchRecord, limits: Limits) -> bool:
    whole, first = record.ended - record.sent, first_token(record)
    pairs = (
        (whole if first is None else first, limits.first_token_ms),
        (per_token(record) or 0, limits.per_token_ms),
        (whole, limits.request_ms),
    )
    return all(limit is None or 1000 * seconds <= limit for seconds, limit in pairs)


def _failures(records: Sequence[BenchRecord]) -> list[Failure]:
    details: dict[str, list[str]] = {}
    for failure in filter(None, (record.failure for record in records)):
        details.setdefault(failure.cause, []).append(failure.detail)
    found = [Failure(cause=cause, count=len(each), example=each[0]) for cause, each in details.items()]
    return sorted(found, key=lambda failure: -failure.count)


def _turns(records: Sequence[BenchRecord], count: int) -> Turns:
    times: list[list[float | None]] = [[] for _ in range(count)]
    for record in records:
        times[record.turn].append(None if record.failure else first_token(record))
    return Turns(
        conversations=len(times[0]),
        first_turn_ms=spread(times[0]),
        later_turns_ms=spread(itertools.chain.from_iterable(times[1:])),
        each_turn_ms=[spread(each) for each in times],
    )


def level(
    records: Sequence[BenchRecord],
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    speed: float | None = None,
    limits: Limits | None = None,
    cpu_seconds: float = 0,
    turns: int = 1,
) -> Level:
    succeeded = [record for record in records if not record.failure]
    seconds = max(record.ended for record in records) - min(record.sent for record in records)
    output_tokens = sum(record.output_tokens for record in succeeded)
    return Level(
        concurrency=concurrency,
        rate=rate,
        speed=speed,
        requests=len(records),
        failed=len(records) - len(succeeded),
        failures=_failures(records),
        seconds=seconds,
        prompt_tokens=sum(record.prompt_tokens for record in succeeded),
        cached_tokens=sum(record.cached_tokens for record in succeeded),
        output_tokens=output_tokens,
        requests_per_second=len(succeeded) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        good_requests_per_second=sum(_within(record, limits) for record in succeeded) / seconds if limits else None,
        first_token_ms=spread(map(first_token, succeeded)),
        second_token_ms=spread(map(second_token, succeeded)),
        between_tokens_ms=spread(b - a for record in succeeded for a, b in itertools.pairwise(record.chunks)),
        per_token_ms=spread(map(per_token, succeeded)),
        request_ms=spread(record.ended - record.sent for record in succeeded),
        generator_cores=cpu_seconds / seconds,
        turns=_turns(records, turns) if turns > 1 else None,
    )
