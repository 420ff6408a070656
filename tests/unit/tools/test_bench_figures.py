import asyncio
import itertools
import random
import statistics

import pytest

from pdserve.tools.bench import figures, load
from pdserve.tools.bench.results import Limits
from pdserve.tools.bench.targets.target import BenchRecord, RequestFailed


def test_percentiles_are_interpolated():
    found = figures.spread(n / 1000 for n in range(100, 0, -1))
    assert (found.samples, found.mean, found.p50, found.p90, found.p99, found.max) == (
        100,
        50.5,
        50.5,
        90.1,
        99.01,
        100,
    )


def test_tokens_come_from_usage_and_gaps_from_chunks():
    level = figures.level([BenchRecord(sent=10, chunks=[11, 11.5, 13], ended=14, output_tokens=9)])
    assert (level.first_token_ms.p50, level.second_token_ms.p50, level.request_ms.p50) == (1000, 1500, 4000)
    assert (level.between_tokens_ms.samples, level.between_tokens_ms.max) == (2, 1500)
    assert level.per_token_ms.p50 == 250
    assert level.output_tokens_per_second == 9 / 4


@pytest.mark.parametrize(("chunks", "tokens", "second"), [([1], 5, 1), ([1], 1, None), ([], 1, None)])
def test_the_second_token_of_short_answers(chunks, tokens, second):
    assert figures.second_token(BenchRecord(chunks=chunks, output_tokens=tokens)) == second


def test_failed_requests_are_grouped_by_cause_and_left_out_of_the_figures():
    failed = [
        BenchRecord(chunks=[0.1], ended=2, output_tokens=50, failure=RequestFailed(cause, f"detail {index}"))
        for index, cause in enumerate(["timeout", "HTTP 429", "HTTP 429"])
    ]
    level = figures.level([*failed, BenchRecord(chunks=[1], ended=1, output_tokens=4)], limits=Limits(request_ms=9000))
    assert [(f.cause, f.count, f.example) for f in level.failures] == [
        ("HTTP 429", 2, "detail 1"),
        ("timeout", 1, "detail 0"),
    ]
    assert (level.failed, level.output_tokens, level.first_token_ms.samples) == (3, 4, 1)
    assert level.requests_per_second == level.good_requests_per_second == 0.5


@pytest.mark.parametrize(
    ("limits", "good"),
    [
        (Limits(first_token_ms=1000), 2),
        (Limits(per_token_ms=1000), 2),
        (Limits(request_ms=3000), 1),
        (Limits(first_token_ms=1000, per_token_ms=1000), 1),
    ],
)
def test_goodput_needs_every_limit(limits, good):
    quick, late, slow = ([1, 2], [3, 4], [1, 4])
    records = [BenchRecord(chunks=chunks, ended=chunks[-1], output_tokens=2) for chunks in (quick, late, slow)]
    assert figures.level(records, limits=limits).good_requests_per_second == good / 4


async def test_arrivals_at_a_rate_are_exponential_and_do_not_drift(monkeypatch):
    now, sleep = 0.0, asyncio.sleep

    async def oversleep(seconds):
        nonlocal now
        await sleep(0)
        now += seconds + 0.001

    class Instant:
        async def send(self, payload, record):
            pass

    monkeypatch.setattr(load, "time", type("Clock", (), {"perf_counter": lambda: now}))
    monkeypatch.setattr(load.asyncio, "sleep", oversleep)
    records = await load.Sender(Instant(), 60).at_rate([b""] * 4000, 50, random.Random(1))
    gaps = [b.sent - a.sent for a, b in itertools.pairwise(records)]
    assert statistics.mean(gaps) == pytest.approx(1 / 50, rel=0.03)
    assert statistics.stdev(gaps) == pytest.approx(1 / 50, rel=0.1)
