"""The times of the paced worker."""

import pytest

from scripts.paced import pace


def test_the_times_are_the_published_ones():
    assert pace.step_seconds([(300, 1)] * 4) == pytest.approx(7.4e-3, rel=0.02)
    assert pace.step_seconds([(0, 2718)], media_tokens=2691) == pytest.approx(126e-3, rel=0.02)


@pytest.mark.parametrize("new", [1, 200])
def test_a_long_context_slows_prompts_and_streams(new):
    assert pace.step_seconds([(60_000, new)]) > 1.3 * pace.step_seconds([(100, new)])


def test_a_small_chunk_rides_along_with_streams():
    streams = [(300, 1)] * 8
    assert pace.step_seconds([*streams, (0, 128)]) == pytest.approx(pace.step_seconds(streams), rel=0.01)


def test_a_gpu_runs_one_step_at_a_time_and_banks_no_idle_time():
    gpu = pace.Timeline()
    assert [gpu.book(now, 2) for now in (10, 11, 20)] == [12, 14, 22]


def test_loads_share_the_link():
    link, each = pace.Link(), pace.link_seconds(2000)
    link.start("a", 2000, 0)
    link.start("b", 2000, 0)
    assert [link.carrying(turns * each) for turns in (0.9, 1.1, 1.9, 2.1)] == [["a", "b"], ["b"], ["b"], []]
