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
from pdserve.transport import net
from pdserve_engine.errors import SetupError
from scripts.compare import commands, footage, processes, repeats, report, targets
from scripts.compare.__main__ import parse
from scripts.compare.config import MEASURES, STACKS, Config
from scripts.compare.run import Run
from scripts.compare.samples import Samples
from scripts.compare.stack import Failed, running


@pytest.fixture
def config(tmp_path):
    return Config(
        model="a/model",
        tiny=False,
        engine_flags=["--max-model-len", "4096"],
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


def test_targets_compare_medians_with_the_better_peer():
    samples = sampled(
        text_first_token_ms={"pdserve": [104, 900, 90], "vllm": [100], "smg": [130], "vllm-router": [104]},
        streams_tokens_per_second={"pdserve": [95], "smg": [90], "vllm-router": [100]},
        streams_cpu_us_per_token={"pdserve": [50], "smg": [200]},
        admission_identity_ms={"pdserve": [30]},
        admission_reprocess_ms={"pdserve": [1000]},
    )
    assert [(v.against, v.ratio, v.met) for v in targets.judge(samples)] == [
        ("vllm", 1.04, False),
        ("vllm-router (better peer)", 1, False),
        ("smg (only peer run)", 0.25, True),
        ("reprocessing", 0.03, False),
        ("vllm-router (better peer)", 0.95, False),
    ]


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("repeated_photo", 50),
        ("repeated_video", 25),
        ("conversation_text", 100),
        ("beside_videos", 50),
        ("picture", 95),
        ("text", 100),
    ],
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
    monkeypatch.setattr(repeats, "PHOTO_SIZE", (64, 48))
    measures, samples = ["conversation", "repeated-photo", "repeated-video", "beside-videos"], Samples()
    (config.out / "logs").mkdir()
    await Run(dataclasses.replace(config, stacks=["pdserve"], measures=measures, rounds=2), samples).all()
    for name in ("conversation_text", "repeated_photo", "repeated_video", "beside_videos"):
        assert len(samples.rounds(f"{name}_first_token_ms", "pdserve")) == 2
    assert len({json.dumps(messages) for messages in sent}) == len(sent)
    parts = [messages[0]["content"][0] for messages in sent if isinstance(messages[0]["content"], list)]
    videos = collections.Counter(part["video_url"]["url"] for part in parts if "video_url" in part)
    assert sorted(videos.values()) == [1] * 5 + [4]


def test_the_report_has_the_spread_and_says_when_the_run_failed(config):
    report.write(sampled(text_first_token_ms={"pdserve": [110, 130, 120], "vllm": [100]}), config, "a request failed")
    table, document = (config.out / "results.md").read_text(), json.loads((config.out / "results.json").read_text())
    assert table.startswith("This run failed")
    assert "120 (110 to 130)" in table
    assert "missed" in table
    assert (document["version"], document["failure"]) == (1, "a request failed")
    assert document["figures"]["text_first_token_ms"]["pdserve"]["rounds"] == [110, 130, 120]
    assert (config.out / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["vllm", "vllm-chunked", "smg", "vllm-router"])
@pytest.mark.slow
def test_the_others_get_our_flags_our_cpu_fixes_and_loopback(config, name):
    ours, recipe = commands.recipe("pdserve", config).engines[0], commands.recipe(name, config)
    for engine in recipe.engines:
        line = " ".join(engine.line)
        assert "--max-model-len 4096" in line
        assert "--dtype float32" in line
        assert ("scripts.compare.peer_connector" in line) == bool(recipe.router)
        assert "--host 127.0.0.1" in line
        assert line.endswith(" --enable-chunked-prefill") == (name == "vllm-chunked")
        assert ours.env.items() <= engine.env.items()
    if recipe.router:
        assert "--host 127.0.0.1" in " ".join(recipe.router.line)
        assert "--prometheus-host 127.0.0.1" in " ".join(recipe.router.line)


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
            assert "--worker-cls" not in engine.line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stacks sglang", "is not one of"),
        ("--stacks smg --measures admission", "needs one of these stacks: pdserve"),
        ("--stacks smg,pdserve --measures scale", "applies to the stack smg"),
        ("--measures scale -- --dtype half", "runs no model"),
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
