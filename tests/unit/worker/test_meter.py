"""A worker's measuring of its own speeds."""

from types import SimpleNamespace

import pytest

from pdserve.contract.load import Work
from pdserve.worker.capacity.meter import Meter


class Stream(SimpleNamespace):
    __hash__ = object.__hash__


def computed(meter, now, work, seconds):
    meter.begin_prompt(now)
    meter.end_prompt(work, now + seconds)
    return now + seconds


def test_it_tells_a_prompts_fixed_time_from_its_tokens_and_its_media():
    meter, now = Meter(1, 0), 0
    for work in (Work(1, 1), Work(1, 2000), Work(1, 8000), Work(1, 1000, 2)):
        now = computed(meter, now, work, 0.02 + work.tokens * 1e-4 + work.media * 0.3)
    speeds = meter.speeds(now)
    found = (speeds.prompt_seconds, speeds.prompt_token_seconds, speeds.media_seconds)
    assert found == pytest.approx((0.02, 1e-4, 0.3), rel=0.01)


def test_prompts_that_queue_are_not_charged_for_their_wait():
    meter = Meter(1, 0)
    for _ in range(3):
        meter.begin_prompt(0)
    for done in range(1, 4):
        meter.end_prompt(Work(1, 1000), done / 10)
    assert meter.speeds(1).prompt_token_seconds == pytest.approx(1e-4)


def test_a_cancelled_prompt_gives_no_figure():
    meter = Meter(1, 0)
    computed(meter, 0, None, 5)
    assert not meter.speeds(5).ListFields()


def test_it_tells_a_steps_fixed_time_from_each_streams():
    meter, now = Meter(1, 0), 0
    for count in (1, 16):
        streams = [Stream(generated=0) for _ in range(count)]
        for stream in streams:
            meter.begin_stream(stream, now)
        now += 100 * (0.01 + count * 0.001)
        for stream in streams:
            stream.generated = 100
        for stream in streams:
            meter.end_stream(stream, now)
    speeds = meter.speeds(now)
    assert (speeds.step_seconds, speeds.step_sequence_seconds) == pytest.approx((0.01, 0.001))


def test_steps_beside_a_prompt_are_not_timed():
    meter, stream = Meter(1, 0), Stream(generated=0)
    meter.begin_stream(stream, 0)
    meter.begin_prompt(0)
    stream.generated += 40
    meter.end_prompt(None, 0.5)
    stream.generated += 100
    assert meter.speeds(1.5).step_seconds == pytest.approx(0.01)
