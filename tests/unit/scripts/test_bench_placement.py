"""The measures of `make bench` that compare placements."""

import asyncio
import dataclasses
import itertools
import json

import psutil
import pytest

from pdserve.tools.bench.load import Sender
from pdserve.tools.bench.targets.target import BenchRecord, RequestFailed
from scripts.compare import commands, follow_up, goodput, mixes, report, targets
from scripts.compare.__main__ import parse
from scripts.compare.run import Run
from scripts.compare.samples import Samples


def configured(flags, out="out"):
    return dataclasses.replace(parse(["--model=a/model", f"--out={out}", *flags.split()]), device="cpu", in_turn=False)


def sampled(**figures):
    return Samples({figure: dict(stacks) for figure, stacks in figures.items()})


@pytest.mark.parametrize(
    ("measures", "stacks"),
    [
        ("mixes,goodput", ["vllm-pair", "pdserve", "pdserve-auto"]),
        ("follow-up", ["vllm", "pdserve-auto"]),
        ("plan", ["pdserve"]),
    ],
)
def test_a_measure_asks_only_for_its_own_stacks(measures, stacks):
    assert configured(f"--measures={measures}").stacks == stacks


def test_the_pair_is_two_plain_servers_with_our_settings_behind_a_balancer_on_loopback():
    config = configured("")
    pair, ours = commands.recipe("vllm-pair", config), commands.recipe("pdserve", config)
    for server, worker in zip(pair.engines, ours.engines, strict=True):
        assert worker.env.items() <= server.env.items()
        assert "--kv-transfer-config" not in server.line
        assert f"http://127.0.0.1:{server.port}" in pair.router.line
    assert all("--host 127.0.0.1" in " ".join(command.line) for command in pair.commands)


async def test_only_requests_that_ran_wholly_under_full_load_are_measured():
    class Queue:
        """Serves one request at a time, and notes how many were open as each ended."""

        def __init__(self):
            self.turn, self.open, self.open_at_end = asyncio.Lock(), 0, {}

        async def send(self, payload, trace):
            self.open += 1
            async with self.turn:
                await asyncio.sleep(0)
                await asyncio.sleep(0)
                self.open_at_end[id(trace)] = self.open
            self.open -= 1

    measured, sent = await mixes.steady(Sender(queue := Queue(), 600), itertools.repeat(b""))
    assert measured[0] is sent[mixes.CALLERS]
    assert [queue.open_at_end[id(trace)] for trace in measured] == [mixes.CALLERS] * mixes.MEASURED


async def test_a_failure_ends_a_mix():
    class Refusing:
        async def send(self, payload, trace):
            raise RequestFailed("HTTP 500")

    _, sent = await mixes.steady(Sender(Refusing(), 600), itertools.repeat(b""))
    assert [trace.failure.cause for trace in sent] == ["HTTP 500"]


def test_the_rate_is_the_callers_over_the_mean_duration():
    assert mixes.per_second([BenchRecord(sent=0, ended=3), BenchRecord(sent=50, ended=55)]) == mixes.CALLERS / 4


def test_goodput_has_its_load_and_its_limits_from_unloaded_times():
    terms = goodput.Terms.of(picture_ms=400, per_token_ms=5)
    assert terms == goodput.Terms(seconds=16, streams=64, first_token_ms=2000, gap_ms=125)
    chunks = {(2, 2.125, 2.25): True, (2.1, 2.11): False, (1, 1.01, 1.14, 1.15): False}
    assert {each: terms.met_by(BenchRecord(chunks=list(each))) for each in chunks} == chunks


def test_each_placement_target_has_its_row():
    samples = sampled(
        mix_long_prompts_per_second={"pdserve-auto": [95], "vllm-pair": [100], "pdserve": [40]},
        mix_long_prompts_predicted_per_second={"pdserve": [50]},
        mix_pictures_per_second={"pdserve-auto": [94], "vllm-pair": [100], "pdserve": [50]},
        mix_pictures_predicted_per_second={"pdserve": [37]},
        goodput_per_second={"pdserve-auto": [4], "vllm-pair": [0], "pdserve": [5]},
        follow_up_first_token_ms={"pdserve-auto": [30], "vllm": [30]},
        follow_up_turns={"pdserve-auto": [10, 10, 10]},
        follow_up_handoffs={"pdserve-auto": [0, 0, 3]},
    )
    assert [(v.against, v.ratio, v.met) for v in targets.judge(samples)] == [
        ("vllm-pair", 0.95, True),
        ("vllm-pair", 0.94, False),
        ("vllm-pair", None, True),
        ("pdserve", 0.8, False),
        ("vllm", 1, True),
        ("the turns", 0.1, False),
        ("measured", 1.25, True),
        ("measured", 0.74, False),
    ]
    assert report.markdown(samples).count("missed") == 4


@pytest.mark.slow
async def test_a_run_takes_the_placement_measures_on_shared_workers(tmp_path, monkeypatch):
    started, scripted, send, sent = [], commands.scripted(1, 64), Sender.one, []

    def recipe(name, config):
        started.append(name)
        return dataclasses.replace(scripted, name=name)

    async def noting(self, payload, trace):
        sent.append(payload)
        await send(self, payload, trace)

    short = [dataclasses.replace(mix, output_tokens=4) for mix in mixes.MIXES[:2]]
    monkeypatch.setattr(commands, "recipe", recipe)
    monkeypatch.setattr(Sender, "one", noting)
    for name, value in {"MIXES": short, "CALLERS": 2, "MEASURED": 2}.items():
        monkeypatch.setattr(mixes, name, value)
    monkeypatch.setattr(goodput, "ARRIVING_PICTURES", 2)
    monkeypatch.setattr(follow_up, "CONVERSATIONS", 1)
    config = configured("--stacks=pdserve,pdserve-auto --measures=mixes,goodput,follow-up --rounds=1", tmp_path)
    (tmp_path / "logs").mkdir()
    before, samples = set(psutil.Process().children()), Samples()
    await Run(dataclasses.replace(config, start_seconds=120), samples).all()

    assert (started, len(set(sent))) == (["pdserve"], len(sent))
    assert set(psutil.Process().children()) <= before
    for figure in ("mix_long_prompts_per_second", "mix_pictures_gap_p99_ms", "goodput_per_second"):
        assert samples.values[figure].keys() == {"pdserve", "pdserve-auto"}
    (gap_ms,) = samples.rounds("goodput_gap_limit_ms", "pdserve")
    assert f"--token-gap-ms={gap_ms} " in (tmp_path / "logs/placement/pdserve-auto-router-with-gap.log").read_text()
    auto = {figure: samples.median(figure, "pdserve-auto") for figure in samples.values}
    for name in ("mix_pictures", "goodput", "follow_up"):
        assert sum(auto[f"{name}_{each}_percent"] for each in ("split", "decode", "prefill")) == pytest.approx(100)
    assert auto["follow_up_handoffs"] == follow_up.TURNS * auto["follow_up_split_percent"] / 100
    report.write(samples, config, None)
    assert len(json.loads((tmp_path / "results.json").read_text())["targets"]) == 2
