import base64
import collections
import dataclasses
import io
import json
import os
import sys
import time

import av
import psutil
import pytest

from pdserve.tools.bench.targets.openai_target import OpenAiTarget
from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.transport import net
from pdserve_engine.errors import SetupError
from scripts.compare import commands, footage, new_media, peers, processes, report, router_core, serving, targets, turns
from scripts.compare.__main__ import parse
from scripts.compare.config import MEASURES, STACKS, Config
from scripts.compare.run import Run
from scripts.compare.samples import Samples
from scripts.compare.stack import Failed, running
from scripts.paced import launch


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "rust_front_end", lambda: "vllm-rs")
    return Config(
        model="a/model",
        tiny=False,
        paced=False,
        engine_flags=[],
        device="cpu",
        stacks=STACKS,
        measures=list(MEASURES),
        rounds=3,
        in_turn=False,
        start_seconds=30,
        out=tmp_path,
    )


def sampled(**figures):
    samples = Samples()
    for figure, stacks in figures.items():
        for stack, rounds in stacks.items():
            for value in rounds:
                samples.add(stack, {figure: value})
    return samples


def test_targets_compare_medians_with_the_best_peer():
    samples = sampled(
        turn_first_token_ms={"pdserve": [50, 900, 40], "engine": [20], "vllm": [300], "dynamo": [100]},
        turn_second_token_ms={"pdserve": [61], "vllm": [100], "dynamo": [110]},
        streams_cpu_us_per_token={"pdserve": [50], "engine": [1], "smg": [200], "vllm-rust": [100]},
        grpc_streams_cpu_us_per_token={"pdserve": [30]},
        admission_identity_ms={"pdserve": [30]},
        admission_reprocess_ms={"pdserve": [1000]},
    )
    assert [(v.against, v.ratio, v.met) for v in targets.judge(samples)] == [
        ("dynamo (best of 2)", 0.5, True),
        ("vllm (best of 2)", 0.61, False),
        ("vllm-rust (best of 2)", 0.5, False),
        ("vllm-rust (best of 2)", 0.3, True),
        ("reprocessing", 0.03, False),
    ]


def test_new_text_is_judged_by_what_is_added_to_the_engines_time():
    samples = sampled(
        text_first_token_ms={"engine": [50], "vllm": [70], "pdserve": [65]},
        text_second_token_ms={"vllm": [80], "pdserve": [86]},
        text_link_ms={"engine": [6]},
    )
    assert [(v.ours, v.theirs, v.met) for v in targets.judge(samples)] == [(15, 20, False), (86, 86, True)]


def test_new_media_is_judged_by_what_is_added_and_prepared_media_against_one_server():
    samples = sampled(
        photo_first_token_ms={"engine": [100], "vllm": [400], "smg": [300], "pdserve": [210]},
        prepared_photo_first_token_ms={"pdserve": [40]},
    )
    assert [(v.ours, v.theirs, v.met) for v in targets.judge(samples)] == [(110, 200, False), (40, 400, True)]


def test_a_router_core_is_judged_against_the_baseline_and_grpc_against_http():
    samples = sampled(
        router_http_tokens_per_second={"baseline": [10], "pdserve": [40]},
        router_grpc_tokens_per_second={"baseline": [1], "pdserve": [30]},
        router_http_requests_per_second={"baseline": [10], "pdserve": [19]},
    )
    assert [(v.ratio, v.met) for v in targets.judge(samples)] == [(4, True), (0.75, False), (1.9, False)]


def test_a_history_has_its_length_and_its_screenshots_are_distinct_and_the_users():
    messages = turns.history(20)
    shown = [message for message in messages if isinstance(message["content"], list)]
    assert (len(messages), messages[-1]["role"], {message["role"] for message in shown}) == (100, "assistant", {"user"})
    assert len({message["content"][0]["image_url"]["url"] for message in shown}) == 20
    assert sum(len(message["content"].split()) for message in turns.history(0)) == pytest.approx(60_000, rel=0.01)


@pytest.mark.parametrize(("pieces", "seconds"), [(["", " one", " two"], 2), (["", " one two", " three"], 1)])
def test_a_second_token_that_came_in_the_first_chunk_counts_from_there(pieces, seconds):
    assert turns.second_token(BenchRecord(sent=10, chunks=[11, 12], answer=pieces)) == seconds


@pytest.mark.parametrize(
    ("name", "most"), [("repeated_photo", 50), ("repeated_video", 25), ("beside_videos", 50), ("video", 50)]
)
def test_each_first_token_has_its_bound_against_one_server(name, most):
    for ours, met in ((most, True), (most + 1, False)):
        samples = sampled(**{f"{name}_first_token_ms": {"pdserve": [ours], "vllm": [100]}})
        assert [verdict.met for verdict in targets.judge(samples)] == [met]


def test_the_peak_is_the_better_median_and_not_the_better_of_each_round():
    samples = sampled(
        overload_4_callers_per_second={"pdserve": [12, 8, 9]},
        overload_8_callers_per_second={"pdserve": [8, 12, 10]},
        overload_per_second={"pdserve": [9, 9, 9]},
    )
    assert [(v.theirs, v.ratio, v.met) for v in targets.judge(samples)] == [(10, 0.9, False)]


def test_footage_is_30_seconds_of_whole_frames_and_new_each_time():
    first, second = (base64.b64decode(footage.video()["video_url"]["url"].partition(",")[2]) for _ in range(2))
    assert first != second
    with av.open(io.BytesIO(first)) as video:
        assert video.duration == 30 * av.time_base
        frames = [(round(30 * frame.time), frame.is_corrupt) for frame in video.decode()]
    assert frames == [(number, False) for number in range(900)]


@pytest.mark.slow
async def test_a_run_takes_the_media_measures_and_repeats_only_what_it_says(config, monkeypatch):
    sent, send = [], OpenAiTarget.send

    async def noting(self, payload, trace):
        sent.append(json.loads(payload)["messages"])
        await send(self, payload, trace)

    monkeypatch.setattr(OpenAiTarget, "send", noting)
    monkeypatch.setattr(commands, "recipe", lambda name, _: dataclasses.replace(commands.scripted(1, 64), name=name))
    monkeypatch.setattr(footage, "SIZE", (64, 48))
    monkeypatch.setattr(new_media, "PHOTO_SIZE", (64, 48))
    measures, samples = ["repeated-photo", "repeated-video", "beside-videos"], Samples()
    (config.out / "logs").mkdir()
    await Run(dataclasses.replace(config, stacks=["pdserve"], measures=measures, rounds=2), samples).all()
    for name in ("repeated_photo", "repeated_video", "beside_videos"):
        assert len(samples.rounds(f"{name}_first_token_ms", "pdserve")) == 2
    assert len({json.dumps(messages) for messages in sent}) == len(sent)
    parts = [messages[0]["content"][0] for messages in sent if isinstance(messages[0]["content"], list)]
    videos = collections.Counter(part["video_url"]["url"] for part in parts if "video_url" in part)
    assert sorted(videos.values()) == [1] * 5 + [4]


@pytest.mark.slow
async def test_a_run_takes_a_router_core_beside_an_earlier_commits(config, monkeypatch):
    monkeypatch.setattr(serving, "STREAMS", 4)
    monkeypatch.setattr(serving, "STREAM_TOKENS", 8)
    monkeypatch.setattr(router_core, "REQUESTS", 8)
    baseline, samples = peers.sources_of("HEAD", config.out / "baselines"), Samples()
    (config.out / "logs").mkdir()
    changes = {"stacks": ["pdserve"], "measures": ["router"], "rounds": 1, "baseline": baseline}
    await Run(dataclasses.replace(config, **changes), samples).all()
    assert len(targets.judge(samples)) == 4
    assert f"{baseline}/servicer" in (config.out / "logs/scripted/baseline-router.log").read_text()


@pytest.mark.parametrize("changes", [{"paced": True}, {"in_turn": True}, {}])
def test_the_groups_take_each_measure_once_on_each_of_its_stacks(config, changes):
    measures = {"turn", "screenshots", "picture"}
    groups = dataclasses.replace(config, **changes).groups(measures)
    taken = [(stack, measure) for group in groups for stack in group.stacks for measure in group.measures_of(stack)]
    assert sorted(taken) == sorted((stack, measure) for measure in measures for stack in MEASURES[measure])
    assert max(len(group.stacks) for group in groups) == (5 if "paced" in changes else 1 if changes else 6)


def test_the_four_stacks_that_take_media_are_not_all_up_at_once(config):
    media = dataclasses.replace(config, paced=True, stacks=MEASURES["video"], measures=["video"])
    assert [group.stacks for group in media.groups({"video"})] == [["vllm", "smg", "pdserve"], ["vllm-router"]]


def test_a_paced_report_says_that_it_is_emulated_and_has_the_engines_column():
    samples = sampled(turn_first_token_ms={"pdserve": [50], "engine": [20]})
    note, _, heading, *_ = report.markdown(samples, paced=True).splitlines()
    assert "emulated" in note
    assert heading.split("|")[2].strip() == "engine"
    assert "emulated" not in report.markdown(samples, paced=False)


def test_the_report_has_the_spread_and_says_when_the_run_failed(config):
    report.write(sampled(turn_first_token_ms={"pdserve": [110, 130, 120], "vllm": [100]}), config, "a request failed")
    table, document = (config.out / "results.md").read_text(), json.loads((config.out / "results.json").read_text())
    assert table.startswith("This run failed")
    assert "120 (110 to 130)" in table
    assert "missed" in table
    assert (document["version"], document["failure"]) == (2, "a request failed")
    assert document["figures"]["turn_first_token_ms"]["pdserve"]["rounds"] == [110, 130, 120]
    assert (config.out / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["vllm", "vllm-rust", "smg", "vllm-router", "dynamo"])
def test_the_others_get_our_pace_our_cpu_fixes_and_loopback(config, name):
    config = dataclasses.replace(config, paced=True)
    ours, recipe = commands.recipe("pdserve", config).engines[0], commands.recipe(name, config)
    assert set(launch.FLAGS) < set(ours.line)
    for engine in recipe.engines:
        assert set(launch.FLAGS) < set(engine.line)
        assert ("scripts.compare.peer_connector" in " ".join(engine.line)) == bool(recipe.router)
        assert (ours.env | {"PYTHONPATH": engine.env["PYTHONPATH"]}).items() <= engine.env.items()
    # Dynamo has no flag for most of its sockets, so a run with it has a network namespace.
    for command in recipe.commands if name != "dynamo" else ():
        assert "--host 127.0.0.1" in " ".join(command.line)
    if name in ("smg", "vllm-router"):
        assert "--prometheus-host 127.0.0.1" in " ".join(recipe.router.line)


@pytest.mark.slow
def test_engine_flags_reach_every_engine(config):
    config = dataclasses.replace(config, engine_flags=["--max-model-len", "4096"])
    for name in STACKS:
        assert all("--max-model-len 4096" in " ".join(each.line) for each in commands.recipe(name, config).engines)


@pytest.mark.parametrize("name", STACKS)
def test_every_engine_gets_the_same_media_cache(config, name):
    for engine in commands.recipe(name, dataclasses.replace(config, tiny=True)).engines:
        assert " ".join(engine.line).count("--mm-processor-cache-gb=0.3") == 1


def test_on_one_gpu_every_pair_shares_it_and_starts_in_turn(config, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    for name in ("smg", "vllm-router", "pdserve"):
        recipe = commands.recipe(name, dataclasses.replace(config, device="cuda"))
        assert recipe.starts_in_turn
        for engine in recipe.engines:
            assert engine.env["CUDA_VISIBLE_DEVICES"] == "3"
            assert "--gpu-memory-utilization 0.45" in " ".join(engine.line)
            assert "--worker-cls" not in " ".join(engine.line)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stacks sglang", "is not one of"),
        ("--stacks smg --measures admission", "needs one of these stacks: pdserve"),
        ("--stacks smg,pdserve --measures router", "applies to the stack smg"),
        ("--measures router -- --dtype half", "runs no model"),
        ("--unpaced --measures goodput", "goodput needs paced engines"),
        ("--model a/model --stacks dynamo", "dynamo needs paced engines"),
        ("--measures choosing --baseline HEAD", "needs the measure router"),
        ("--measures router --baseline no-such-commit", "cannot read --baseline"),
    ],
)
def test_a_choice_that_would_measure_nothing_is_refused(flags, message):
    with pytest.raises(SetupError, match=message):
        parse(flags.split())


def test_the_cpu_clock_is_the_processs_own():
    assert time.process_time() <= processes.cpu_seconds(os.getpid()) <= time.process_time()


async def test_a_stack_that_cannot_start_says_why_and_leaves_nothing_running(tmp_path):
    scripts = {"decode": "raise SystemExit('no such model')", "prefill": "import time; time.sleep(60)"}
    engines = [commands.Command(name, [sys.executable, "-c", code], net.free_port()) for name, code in scripts.items()]
    before = set(psutil.Process().children())
    with pytest.raises(Failed, match="decode exited with status 1: no such model"):
        await running(commands.Recipe("broken", "m", engines), tmp_path, 30).__aenter__()
    assert set(psutil.Process().children()) <= before
