"""The measures of `make bench` that compare placements."""

import asyncio
import dataclasses
import itertools
import json

import psutil
import pytest

from pdserve.tools.bench.load import Sender
from pdserve.tools.bench.targets.target import BenchRecord, RequestFailed
from pdserve_engine.process import device
from scripts.compare import chunks, commands, goodput, mixes, report, targets
from scripts.compare.__main__ import parse
from scripts.compare.run import Run
from scripts.compare.samples import Samples
from scripts.compare.stack import Stack
from scripts.paced import launch


@pytest.fixture(autouse=True)
def paced(monkeypatch):
    monkeypatch.setattr(device, "detect", lambda: "cpu")
    monkeypatch.setattr(launch, "model", lambda: "a/model")


def configured(flags, out="out"):
    return parse([f"--out={out}", *flags.split()])


def sampled(**figures):
    return Samples({figure: dict(stacks) for figure, stacks in figures.items()})


@pytest.mark.parametrize(
    ("measures", "stacks"), [("mixes,goodput", ["vllm-plain", "pdserve", "pdserve-auto"]), ("plan", ["pdserve"])]
)
def test_a_measure_asks_only_for_its_own_stacks(measures, stacks):
    assert configured(f"--measures={measures}").stacks == stacks


def test_the_pair_is_two_plain_servers_with_our_settings_behind_a_balancer_on_loopback():
    config = configured("")
    pair, ours = commands.recipe("vllm-plain", config), commands.recipe("pdserve", config)
    for server, worker in zip(pair.engines, ours.engines, strict=True):
        assert worker.env.keys() <= server.env.keys()
        assert set(launch.FLAGS) < set(server.line)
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
    assert measured[0] is sent[mixes.SKIPPED]
    assert [queue.open_at_end[id(trace)] for trace in measured] == [mixes.CALLERS] * mixes.MEASURED


async def test_a_failure_ends_a_mix():
    class Refusing:
        async def send(self, payload, trace):
            raise RequestFailed("HTTP 500")

    _, sent = await mixes.steady(Sender(Refusing(), 600), itertools.repeat(b""))
    assert [trace.failure.cause for trace in sent] == ["HTTP 500"]


def test_the_rate_is_the_callers_over_the_mean_duration():
    assert mixes.per_second([BenchRecord(sent=0, ended=3), BenchRecord(sent=50, ended=55)]) == mixes.CALLERS / 4


def test_goodput_counts_the_requests_that_keep_to_both_limits():
    chunks = {(0.9, 0.92, 0.94): 1, (1.1, 1.11): 0, (0.1, 0.11, 0.14, 0.15): 0}
    counted = {each: goodput.good_per_second([BenchRecord(chunks=list(each))], 25) * goodput.SECONDS for each in chunks}
    assert counted == chunks


def test_from_the_second_token_a_hand_off_counts_as_a_wait_and_not_as_a_gap():
    soon, late = BenchRecord(chunks=[0.1, 0.2, 0.21]), BenchRecord(chunks=[0.95, 1.05, 1.06])
    assert [goodput.good_per_second([soon, late], 25, skipped) * goodput.SECONDS for skipped in (0, 1)] == [0, 1]


async def test_the_plain_servers_goodput_is_that_of_the_better_finalist_for_each_limit(tmp_path, monkeypatch):
    config, samples = configured("--measures=goodput --rounds=3", tmp_path), Samples()
    tries = {25: {256: 9, 512: 8}, 50: {1024: 21, 512: 20}}
    rounds = {25: {256: 10, 512: 7}, 50: {1024: 15, 512: 22}}
    plain = Stack(commands.recipe("vllm-plain", config), tmp_path, 1)

    async def measure(gaps, seed, stack):
        size, rates = int(chunks.file(tmp_path).read_text()), tries if seed == config.rounds else rounds
        return {f"goodput_{gap}_per_second": rates[gap].get(size, 0) for gap in gaps}

    async def only_plain(*_):
        return {plain: goodput.GAPS_MS}

    monkeypatch.setattr(goodput, "measure", measure)
    monkeypatch.setattr(Run, "_for_goodput", only_plain)
    monkeypatch.setattr(Run, "_take", lambda _, step, stack: step(stack))
    (tmp_path / "logs").mkdir()
    await Run(config, samples)._goodput([plain])
    for gap, size in ((25, 256), (50, 512)):
        assert samples.rounds(f"goodput_{gap}_chunk_tokens", "vllm-plain") == [size]
        assert samples.rounds(f"goodput_{gap}_per_second", "vllm-plain") == [rounds[gap][size]] * 3


def test_four_workers_keep_the_pairs_engines_and_the_router_knows_them_all():
    config = configured("")
    for name, roles in (("vllm-plain", (0, 0)), ("pdserve", (3, 1))):
        wide = commands.widened(pair := commands.recipe(name, config), config, 4)
        line = " ".join(wide.router.line)
        assert (wide.engines[:2], len({engine.name for engine in wide.engines})) == (pair.engines, 4)
        assert all(f"127.0.0.1:{engine.port}" in line for engine in wide.engines)
        assert (line.count("--prefill="), line.count("--decode=")) == roles


def test_each_placement_target_has_its_row():
    samples = sampled(
        mix_long_prompts_per_second={"pdserve-auto": [97], "vllm-plain": [100], "pdserve": [40]},
        mix_long_prompts_predicted_ratio={"pdserve": [1.25]},
        mix_balanced_per_second={"pdserve-auto": [96], "vllm-plain": [100], "pdserve": [100]},
        mix_balanced_predicted_ratio={"pdserve": [0.74]},
        goodput_25_per_second={"pdserve-auto": [4], "vllm-plain": [0]},
        goodput_50_per_second={"pdserve-auto": [0], "vllm-plain": [5], "pdserve": [9]},
    )
    assert [(v.ratio, v.met) for v in targets.judge(samples)] == [
        (0.97, True),
        (0.96, False),
        (None, True),
        (0, False),
        (1.25, True),
        (0.74, False),
    ]
    assert report.markdown(samples, paced=True).count("missed") == 3


@pytest.mark.slow
async def test_a_run_tunes_the_plain_servers_and_shares_our_workers(tmp_path, monkeypatch):
    started, sizes, measure = [], [], mixes.measure

    def recipe(name, config):
        started.append(name)
        return dataclasses.replace(commands.scripted(1, 64), name=name)

    def widened(pair, config, workers):
        return pair

    async def best_at_1024(mix, stack):
        if stack.name != "vllm-plain":
            return await measure(mix, stack)
        sizes.append(size := int(chunks.file(tmp_path).read_text()))
        return {f"{mix.name}_per_second": 1 + (size == 1024)}

    monkeypatch.setattr(commands, "recipe", recipe)
    monkeypatch.setattr(commands, "widened", widened)
    for name, value in {"MIXES": mixes.MIXES[:1], "CALLERS": 2, "SKIPPED": 2, "MEASURED": 2}.items():
        monkeypatch.setattr(mixes, name, value)
    monkeypatch.setattr(mixes, "measure", best_at_1024)
    monkeypatch.setattr(goodput, "SECONDS", 0.5)
    config = configured("--measures=mixes,goodput --rounds=2", tmp_path)
    (tmp_path / "logs").mkdir()
    before, samples = set(psutil.Process().children()), Samples()
    await Run(dataclasses.replace(config, start_seconds=120), samples).all()

    assert (started, sizes) == (["vllm-plain", "pdserve"], [*chunks.SIZES, 1024, 1024])
    assert set(psutil.Process().children()) <= before
    for figure in ("mix_long_prompts_per_second", "goodput_25_per_second", "goodput_50_per_second"):
        counts = {stack: len(rounds) for stack, rounds in samples.values[figure].items()}
        assert counts == {"engine": 1, "vllm-plain": 2, "pdserve": 2, "pdserve-auto": 2}
    assert "--token-gap-ms=25 " in (tmp_path / "logs/placement/pdserve-auto-router-25-ms.log").read_text()
    shares = (
        samples.rounds(f"goodput_50_{each}_percent", "pdserve-auto")[0] for each in ("split", "decode", "prefill")
    )
    assert sum(shares) == pytest.approx(100)
    report.write(samples, config, None)
    assert len(json.loads((tmp_path / "results.json").read_text())["targets"]) == 3
