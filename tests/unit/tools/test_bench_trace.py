import asyncio
import itertools
import json
import random
from pathlib import Path

import pytest

from pdserve.tools.bench.load import Sender
from pdserve.tools.bench.workloads import trace
from pdserve.tools.bench.workloads.replay import Replay
from pdserve.tools.bench.workloads.trace import Entry
from pdserve_engine.errors import SetupError

GOOD = {"timestamp": 7, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}


def written(tmp_path, *changes):
    (path := tmp_path / "trace.jsonl").write_text("".join(json.dumps(GOOD | each) + "\n" for each in changes))
    return path


def replay(*entries, **settings):
    return Replay(path=Path("trace.jsonl"), entries=entries, **settings)


def test_entries_are_sorted_by_time_and_start_at_zero(tmp_path):
    path = written(tmp_path, {"timestamp": 1500.5, "output_length": 2.0}, {"timestamp": 1000, "session": "a"})
    assert trace.read(path) == [Entry(0, 600, 5, [0, 1]), Entry(500.5, 600, 2, [0, 1])]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timestamp": -1}, "timestamp"),
        ({"input_length": 0}, "input_length"),
        ({"output_length": 1.5}, "output_length"),
        ({"hash_ids": None}, "hash_ids"),
        ({"hash_ids": list(range(38))}, "600 tokens need 2 hash_ids"),
        ({"hash_ids": []}, "600 tokens need 2 hash_ids"),
    ],
)
def test_a_bad_line_is_named(tmp_path, change, message):
    with pytest.raises(SetupError, match=f"line 2: .*{message}"):
        trace.read(written(tmp_path, {}, change))


def test_prompts_share_exactly_the_blocks_with_equal_ids_and_only_within_a_pass():
    entries = [Entry(0, 1100, 1, [0, 1, 2]), Entry(0, 1030, 1, [0, 3]), Entry(0, 1030, 1, [0, 3]), Entry(0, 9, 1, [0])]
    bodies = itertools.islice(replay(*entries).prompts("completions", random.Random(1)), 5)
    a, b, c, short, again = (body["prompt"].split(" ") for body in bodies)
    assert [len(each) for each in (a, b, c, short, again)] == [1100, 1030, 1030, 9, 1100]
    assert (a[:512], a[:9], b[:1024]) == (b[:512], short, c[:1024])
    assert a[512:520] != b[512:520]
    assert b[1024:] != c[1024:]
    assert a[:8] != again[:8]


def test_speed_divides_the_times():
    assert replay(Entry(1000, 1, 1, [0]), Entry(4000, 1, 1, [0])).seconds(2) == [0, 1.5]


def test_a_cut_shortens_the_answer_only_beyond_half_of_the_context():
    lengths = [(900, 100), (901, 100), (100, 5000), (5000, 5000)]
    fitted = replay(*(Entry(0, *each, []) for each in lengths), too_long="cut").fitted(1008, "completions")
    assert [(e.input_length, e.output_length) for e in fitted.entries] == [(900, 100)] * 2 + [(100, 900), (500, 500)]
    assert fitted.too_long_requests == 3


@pytest.mark.parametrize(
    ("too_long", "context", "message"),
    [
        ("refuse", 700, "1 of the trace's 1 requests do not fit"),
        ("skip", 700, "no request of the trace fits"),
        ("cut", 100, "holds no request"),
        ("cut", None, "needs --context-tokens"),
    ],
)
def test_what_cannot_be_fitted_is_refused(too_long, context, message):
    with pytest.raises(SetupError, match=message):
        replay(Entry(0, 600, 5, [0, 1]), too_long=too_long).fitted(context, "chat")


async def test_a_request_waits_for_its_time_and_later_ones_are_not_built():
    sent, scripts = asyncio.Queue(), iter([b"now", b"also now", b"in an hour", b"later"])

    class Unanswering:
        async def send(self, payload, trace):
            sent.put_nowait(payload)
            await asyncio.Event().wait()

    sending = asyncio.create_task(Sender(Unanswering(), 3600).at_times(scripts, [0, 0, 3600, 3601]))
    assert [await sent.get(), await sent.get()] == [b"now", b"also now"]
    await asyncio.sleep(0.05)
    sending.cancel()
    await asyncio.wait([sending])
    assert (sent.empty(), list(scripts)) == (True, [b"later"])
