"""KV from RAM, from disk and from another worker's files, beyond one dense engine."""

import contextlib
import dataclasses
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from scripts import models
from scripts.processes import SMALL_ENGINE, Fleet, wait_until
from scripts.samples import interleaved
from tests.support.engines import families
from tests.support.engines.families import FAMILIES, Family, random_ids
from tests.support.engines.real import Stack
from tests.support.engines.tiers import Tiers

# Each cache holds under 4,000 tokens.
LAYOUTS = {"sliding window": 130, "tensor parallelism 2 to 2": 14}


@contextlib.contextmanager
def with_tiers(family, blocks, logs):
    flags = (f"--num-gpu-blocks-override={blocks}", "--kv-offloading-size=0.1", f"--kv-cache-dir={logs / 'kv'}")
    own = {role: (*getattr(family, role), *flags) for role in ("prefill", "decode")}
    with families.started(dataclasses.replace(family, **own), logs) as stack:
        yield Tiers(stack, logs / "kv")


def restart(tiers, *processes):
    for process in processes:
        process.restart()
    for process in processes:
        process.wait_ready()
    for role in ("prefill", "decode"):
        wait_until(lambda role=role: tiers.stack.router.metric("pdserve_workers", role=role), 60, "a worker to rejoin")


def from_every_place(tiers, bodies):
    for body in bodies:
        assert not tiers.ask({**body, "max_tokens": 1})
    tiers.push_out(5000)
    for body in bodies:
        assert tiers.on_decode_alone(body) >= 512
        with tiers.hits("ram"):
            assert tiers.ask(body) >= 512
    restart(tiers, tiers.stack.prefill)
    for body in bodies:
        with tiers.hits("disk"):
            assert tiers.ask(body) >= 512
    assert not tiers.stack.prefill.metric("pdserve_media_processed_total")


def negate(file, part):
    save_file({name: -each if part in name else each for name, each in load_file(file).items()}, file, {"format": "pt"})


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("name", "blocks"), LAYOUTS.items(), ids=LAYOUTS)
def test_every_answer_is_one_engines(name, blocks, tmp_path):
    with with_tiers(family := FAMILIES[name], blocks, tmp_path) as tiers:
        chats = [{"messages": interleaved(item, "Say more. " * 200)} for item in family.media]
        from_every_place(tiers, [{"prompt": random_ids(900)}, *chats])
        report = families.run_check(tiers.stack.router)
        assert report["passed"], families.faults(report)


@pytest.mark.timeout(1200)
def test_an_adapter_finds_its_own_kv_and_not_that_of_other_weights_under_its_name(tmp_path):
    folder = shutil.copytree(models.built("llama_lora")[0], tmp_path / "adapter")
    flags = (f"--lora-modules=tuned={folder}", "--enable-lora", "--max-lora-rank=8", "--dtype=bfloat16")
    with with_tiers(Family("llama", flags, cpu_needs=()), 14, tmp_path) as tiers:
        base, tuned = ({"prompt": random_ids(900), "model": name} for name in ("tiny", "tuned"))
        from_every_place(tiers, [base, tuned])
        negate(folder / "adapter_model.safetensors", "lora_B")
        restart(tiers, tiers.stack.single, tiers.stack.prefill, tiers.stack.decode)
        assert tiers.ask(base) >= 512 and not tiers.ask(tuned)


@pytest.mark.timeout(1200)
def test_what_an_encoder_has_made_serves_another_worker_from_the_folder(tmp_path):
    model, flags = models.qwen3_vl(), (*SMALL_ENGINE, "--kv-offloading-size=0.1", f"--kv-cache-dir={tmp_path}")
    with Fleet(tmp_path) as fleet:
        single, encoder = fleet.single_server(model, *SMALL_ENGINE), fleet.worker("encode", model, *SMALL_ENGINE)
        workers = [fleet.worker(role, model, *flags) for role in ("prefill", "decode")]
        router = fleet.router(workers[:1], workers[1:], f"--encode={encoder.address}", "--encode-from-pixels=0")
        tiers = Tiers(Stack(fleet, *(each.wait_ready() for each in (single, *workers, router))), tmp_path)
        wait_until(lambda: router.metric("pdserve_workers", role="encode"), 200, "the encoder to join")
        tiers.ask({"messages": interleaved(families.CLIP, "What is it?")})
        tiers.wait_for_files(2, "an identity and embeddings", seconds=20)
        tiers.on_decode_alone({"messages": interleaved("And now?", families.CLIP)})
        assert [each.metric("pdserve_media_processed_total") for each in (encoder, *workers)] == [1, 0, 0]


@pytest.mark.timeout(1200)
def test_other_weights_under_the_same_name_find_nothing(tmp_path):
    model = shutil.copytree(models.qwen3_vl(), tmp_path / "model")
    body = {"messages": interleaved(families.PICTURE, "Say more. " * 200)}
    with Fleet(tmp_path) as fleet:
        single = fleet.single_server(model, *SMALL_ENGINE)
        worker = fleet.worker("decode", model, *SMALL_ENGINE, "--kv-offloading-size=0.1", f"--kv-cache-dir={tmp_path}")
        processes = (single, worker, worker, fleet.router([], [worker], "--decode-fallback"))
        tiers = Tiers(Stack(fleet, *(each.wait_ready() for each in processes)), tmp_path)
        tiers.ask(body)
        wait_until(lambda: len(tiers.files()) >= 4, 20, "two chunks, an identity and embeddings")
        negate(model / "model.safetensors", "proj")
        for process in (single, worker):
            process.restart()
        for process in processes:
            process.wait_ready()
        assert not tiers.ask(body) and worker.metric("pdserve_media_processed_total") == 1
