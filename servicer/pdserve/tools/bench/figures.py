"""Turns traces into figures. docs/bench.md defines each."""

import itertools
import math
from collections.abc import Iterable, Sequence

from pdserve.tools.bench.results import Failure, Level, Limits, Spread, Turns
from pdserve.tools.bench.targets.target import Trace


def spread(seconds: Iterable[float | None]) -> Spread | None:
    """In milliseconds. Percentiles are interpolated between the two nearest samples."""
    ordered = sorted(1000 * value for value in seconds if value is not None)
    if not ordered:
        return None

    def at(share: float) -> float:
        position = share * (len(ordered) - 1)
        below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
        return round(below + (above - below) * (position % 1), 4)

    mean = round(sum(ordered) / len(ordered), 4)
    return Spread(samples=len(ordered), mean=mean, p50=at(0.5), p90=at(0.9), p99=at(0.99), max=at(1))


def first_token(trace: Trace) -> float | None:
    return trace.chunks[0] - trace.sent if trace.chunks else None


def second_token(trace: Trace) -> float | None:
    """If the whole answer came in one chunk, so did its second token."""
    return trace.chunks[:2][-1] - trace.sent if trace.chunks and trace.output_tokens > 1 else None


def per_token(trace: Trace) -> float | None:
    if not trace.chunks or trace.output_tokens < 2:
        return None
    return (trace.chunks[-1] - trace.chunks[0]) / (trace.output_tokens - 1)


def _within(trace: Trace, limits: Limits) -> bool:
    whole, first = trace.ended - trace.sent, first_token(trace)
    pairs = (
        (whole if first is None else first, limits.first_token_ms),
        (per_token(trace) or 0, limits.per_token_ms),
        (whole, limits.request_ms),
    )
    return all(limit is None or 1000 * seconds <= limit for seconds, limit in pairs)


def _failures(traces: Sequence[Trace]) -> list[Failure]:
    details: dict[str, list[str]] = {}
    for failure in filter(None, (trace.failure for trace in traces)):
        details.setdefault(failure.cause, []).append(failure.detail)
    found = [Failure(cause=cause, count=len(each), example=each[0]) for cause, each in details.items()]
    return sorted(found, key=lambda failure: -failure.count)


def _turns(traces: Sequence[Trace], count: int) -> Turns:
    times: list[list[float | None]] = [[] for _ in range(count)]
    for trace in traces:
        times[trace.turn].append(None if trace.failure else first_token(trace))
    return Turns(
        conversations=len(times[0]),
        first_turn_ms=spread(times[0]),
        later_turns_ms=spread(itertools.chain.from_iterable(times[1:])),
        each_turn_ms=[spread(each) for each in times],
    )


def level(
    traces: Sequence[Trace],
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    speed: float | None = None,
    limits: Limits | None = None,
    cpu_seconds: float = 0,
    turns: int = 1,
) -> Level:
    succeeded = [trace for trace in traces if not trace.failure]
    seconds = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    output_tokens = sum(trace.output_tokens for trace in succeeded)
    return Level(
        concurrency=concurrency,
        rate=rate,
        speed=speed,
        requests=len(traces),
        failed=len(traces) - len(succeeded),
        failures=_failures(traces),
        seconds=seconds,
        prompt_tokens=sum(trace.prompt_tokens for trace in succeeded),
        cached_tokens=sum(trace.cached_tokens for trace in succeeded),
        output_tokens=output_tokens,
        requests_per_second=len(succeeded) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        good_requests_per_second=sum(_within(trace, limits) for trace in succeeded) / seconds if limits else None,
        first_token_ms=spread(map(first_token, succeeded)),
        second_token_ms=spread(map(second_token, succeeded)),
        between_tokens_ms=spread(b - a for trace in succeeded for a, b in itertools.pairwise(trace.chunks)),
        per_token_ms=spread(map(per_token, succeeded)),
        request_ms=spread(trace.ended - trace.sent for trace in succeeded),
        generator_cores=cpu_seconds / seconds,
        turns=_turns(traces, turns) if turns > 1 else None,
    )
