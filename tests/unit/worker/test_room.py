"""What a decode worker expects of its link and of its running answers, and a router of a prompt, on a made-up clock."""

import math
from types import SimpleNamespace

from pdserve.contract.capacity import Capacity
from pdserve.router.scheduling.token_estimate import PromptSummary, TokenEstimator
from pdserve.worker.capacity.bandwidth import Bandwidth
from pdserve.worker.capacity.forecast import Forecast

GIGABYTE = 10**9


def running(seconds_left, generated=0):
    return SimpleNamespace(
        blocks=10, blocks_per_token=1 / 16, generated=generated, started_at=-10, seconds_left=lambda _: seconds_left
    )


def test_room_is_granted_ahead_for_answers_that_end_before_a_prefill_would():
    forecast = Forecast(handoff_seconds=18)
    forecast.arrived(0.5)
    assert forecast.freed([running(0.4), running(0.6), running(math.inf)], now=0) == Capacity(1, 10)


def test_what_running_answers_grow_by_during_a_prefill_is_not_granted():
    forecast = Forecast(handoff_seconds=18)
    forecast.arrived(0.5)
    assert forecast.freed([running(math.inf, generated=641)] * 3, now=0) == Capacity(0, -6)


def test_ends_that_nobody_saw_coming_count_only_while_they_are_frequent():
    forecast, answers = Forecast(handoff_seconds=18), [running(math.inf)] * 50
    forecast.arrived(0.5)
    forecast.ended(running(0), 0, at_length=False)
    for _ in range(100):
        forecast.ended(running(0), 0, at_length=True)
    assert forecast.freed(answers, now=0) == Capacity()
    for tenth in range(1, 30):
        forecast.ended(running(0), tenth / 10, at_length=False)
    assert forecast.freed(answers, now=3) == Capacity(5, 50)
    assert forecast.freed(answers, now=6) == Capacity()


def test_a_link_follows_its_speed_down_and_up_and_small_loads_leave_it_alone():
    link, now = Bandwidth(handoff_seconds=21), 0

    def load(size, seconds):
        nonlocal now
        link.begin(size, now)
        link.end(size, now := now + seconds, loaded=True)

    load(GIGABYTE, 10)
    assert round(link.window / GIGABYTE, 1) == 0.7
    for _ in range(5):
        load(GIGABYTE, 0.02)
    load(1000, 0.02)
    assert round(link.window / GIGABYTE) == 350


def test_a_guess_starts_high_falls_slowly_and_rises_at_once():
    sizes, text, picture = TokenEstimator(), PromptSummary(0, text_bytes=4000), PromptSummary(0, media_items=1)
    assert [sizes.tokens(each, context=8192) for each in (text, picture)] == [4000, 4096]
    sizes.learn(text, 1000)
    sizes.learn(picture, 300)
    assert [sizes.tokens(each, context=8192) for each in (text, picture)] == [3250, 300]
    sizes.learn(picture, 5000)
    assert sizes.tokens(picture, context=8192) == 5000
