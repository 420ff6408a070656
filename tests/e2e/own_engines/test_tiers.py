"""KV, identities and embeddings in RAM and on disk. `make test-families` has more layouts."""

import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from scripts import models
from scripts.processes import SMALL_ENGINE, Fleet, wait_until
from scripts.samples import interleaved, part, picture, video
from tests.support import http
from tests.support.engines import families
from tests.support.engines.families import SHORT, random_ids
from tests.support.engines.real import Stack
from tests.support.engines.tiers import RAM_FLAG, Tiers, locked

PROCESSED = "pdserve_media_processed_total"
SIZE = 24 << 20
LONG, WHOLE_CHUNKS = 900, 768


def point(link, target):
    """Makes or changes a link in one step, since a worker that finds no folder makes a new one."""
    (new := link.with_name("new")).symlink_to(target)
    new.replace(link)


@pytest.fixture(scope="module")
def tiers(tmp_path_factory):
    """Both workers share one folder. Each has a cache of 4,000 tokens, and RAM for twice as many."""
    model, logs = models.qwen3_vl(), tmp_path_factory.mktemp("logs")
    (keys := logs / "keys").write_text("admin\n")
    point(logs / "kv", tmp_path_factory.mktemp("disk"))
    folder = (f"--kv-cache-dir={logs / 'kv'}", f"--kv-cache-dir-size={SIZE / 2**30}")
    with Fleet(logs) as fleet:
        single = fleet.single_server(model, *SMALL_ENGINE)
        flags = (*SMALL_ENGINE, "--num-gpu-blocks-override=34", RAM_FLAG, *folder)
        workers = [fleet.worker(role, model, *flags) for role in ("prefill", "decode")]
        router = fleet.router(workers[:1], workers[1:], f"--admin-key-file={keys}")
        stack = Stack(fleet, *(each.wait_ready() for each in (single, *workers, router)))
        yield Tiers(stack, logs / "kv")


def text(seed):
    return {"prompt": random_ids(LONG, seed)}


def about(item, question):
    return {"messages": interleaved("Look. " * 200, item, question)}


def test_a_prompt_that_left_the_cache_comes_back_from_ram_and_then_from_disk(tiers):
    assert tiers.ask(text(1)) == 0
    tiers.push_out(5000)
    with tiers.hits("ram"):
        assert tiers.ask(text(1)) == WHOLE_CHUNKS
    tiers.push_out(10_000)
    with tiers.hits("disk"):
        assert tiers.ask(text(1)) == WHOLE_CHUNKS
    assert tiers.ask({**text(1), "cache_salt": "another"}) == 0


def test_check_tries_each_tier(tiers):
    report = families.run_check(tiers.stack.router)
    verdicts = {each["case"].rpartition(" ")[2]: each["verdict"] for each in report["pairs"][0]["results"]}
    assert report["passed"] and (verdicts["ram"], verdicts["disk"]) == ("same", "same"), families.faults(report)


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "remove", "swap"])
def test_a_damaged_file_is_a_miss(tiers, damage):
    tiers.reset()
    tiers.ask({**(body := text(damage)), "max_tokens": 1})
    first, second, third = tiers.chunks(3)
    data = second.read_bytes()
    changed = {"flip": data[:99] + bytes([data[99] ^ 1]) + data[100:], "cut": data[:-1], "empty": b""}
    second.unlink() if damage == "remove" else second.write_bytes(changed.get(damage, third.read_bytes()))
    assert tiers.on_decode_alone(body) == 256
    assert first.exists()


def test_after_a_reset_a_picture_is_encoded_anew_and_its_files_come_back(tiers):
    for _ in range(2):
        tiers.reset()
        tiers.ask({"messages": interleaved(part("image", picture(8)), "Hello."), "max_tokens": 1})
        tiers.wait_for_files(2, "an identity and embeddings")


def test_a_disk_that_hangs_or_is_gone_holds_no_request_up(tiers):
    tiers.reset()
    tiers.ask({**(body := text("hang")), "max_tokens": 1})
    (file := tiers.chunks(3)[0]).unlink()
    os.mkfifo(file)  # Opening it blocks.
    try:
        assert tiers.on_decode_alone(body) == 0
        assert tiers.on_decode_alone(text("meanwhile")) == 0
    finally:
        os.close(os.open(file, os.O_WRONLY | os.O_NONBLOCK))
        file.unlink(missing_ok=True)
    disk = tiers.folder.readlink()
    point(tiers.folder, os.devnull)
    try:
        assert tiers.ask({"messages": interleaved(part("image", picture(7)), "Hello. " * 200)}) == 0
    finally:
        point(tiers.folder, disk)


def test_a_disk_that_takes_no_more_fails_no_request_and_is_used_again_once_it_does(tiers):
    tiers.reset()
    processes = [*tiers.stack.prefill.family(), *tiers.stack.decode.family()]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for process in processes:  # Their writes then fail, also those to their logs.
            process.rlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        assert tiers.ask(text("full")) == 0
        assert tiers.ask(about(part("image", picture(9)), "Is there room?")) == 0
        tiers.push_out(15_000)
        assert tiers.ask(text("full")) == 0
        wait_until(lambda: not tiers.files(), 10, "no part of a file to be left")
    finally:
        for process in processes:
            process.rlimit(resource.RLIMIT_FSIZE, limits)
    tiers.ask(text("room"))
    tiers.push_out(15_000)
    with tiers.hits("disk"):
        assert tiers.ask(text("room")) == WHOLE_CHUNKS


def test_a_reset_empties_every_tier_under_traffic_and_stops_no_request(tiers):
    tiers.ask(body := text("reset"))
    bodies = [{**text(n), **SHORT, "max_tokens": 100} for n in range(100, 112)]
    with ThreadPoolExecutor(3) as threads:
        answers = [threads.submit(tiers.stack.same_tokens, each) for each in bodies]
        resets = 0
        while not answers[-1].done():
            tiers.reset()
            resets += 1
    assert resets > 3 and all(len(each.result()) == 100 for each in answers)
    assert tiers.ask(body) == 0 and not tiers.stack.router.metric("pdserve_resumes_total")


def test_the_folder_keeps_to_its_size_and_only_its_owner_can_read_it(tiers):
    sizes = []
    for seed in range(10 * SIZE // (3840 << 10)):
        http.ask(tiers.stack.router, {"prompt": random_ids(3900, seed), **SHORT, "max_tokens": 1})
        sizes.append(sum(found.st_size for found in tiers.files().values()))
    assert SIZE * 0.8 < max(sizes) <= SIZE
    with locked(tiers.folder):
        modes = {stat.S_IMODE(path.stat().st_mode) for path in (tiers.folder / "pdserve-kv").rglob("*")}
    assert modes == {0o600, 0o700}
    assert tiers.stack.prefill.metric("pdserve_kv_tier_bytes", tier="disk", state="used") > SIZE / 2


def test_a_worker_that_is_killed_as_it_writes_comes_back_and_decodes_no_media_that_it_has_seen(tiers):
    stack, items = tiers.stack, [part("video", video(5)), part("image", picture(5))]
    tiers.reset()
    for body in (text("kill"), *(about(item, "What is it?") for item in items)):
        tiers.ask(body)
    tiers.wait_for_files(before := 8, "four chunks, and each item's identity and embeddings")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(stack.same_tokens, {"prompt": random_ids(3900, "cut off"), **SHORT})
        wait_until(lambda: len(tiers.files()) > before, 60, "a write")
        stack.prefill.signal(signal.SIGKILL)
        stack.prefill.restart()
        answer.result()
    stack.prefill.wait_ready()
    assert not list(Path("/dev/shm").glob("vllm_offload_pdserve-*"))
    with tiers.hits("disk"):
        assert tiers.ask(text("kill")) == WHOLE_CHUNKS
    on_decode = stack.decode.metric(PROCESSED)
    for item in items:
        assert tiers.ask(about(item, "Another question, please.")) >= 256
        tiers.ask({"messages": interleaved(item, "With no KV at all.")})
        tiers.on_decode_alone({"messages": interleaved("On another worker:", item)})
    assert (stack.prefill.metric(PROCESSED), stack.decode.metric(PROCESSED)) == (0, on_decode)
