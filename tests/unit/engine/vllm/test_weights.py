"""Models that differ in any one byte have different revisions."""

import json
import random
import shutil

import pytest

from pdserve_engine.vllm.weights import Revision

SIZE = 3 << 20


def revision(path):
    return Revision(str(path), None).wait()


@pytest.fixture
def model(tmp_path):
    folder, rng = tmp_path / "model", random.Random(0)
    (folder / "shards").mkdir(parents=True)
    for name in ("a.safetensors", "b.bin", "c.pth", "d.gguf", "shards/e.safetensors", "modeling.py", "config.json"):
        (folder / name).write_bytes(rng.randbytes(SIZE))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "shards/e.safetensors"}}))
    return folder


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        (byte,) = file.read(1)
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def test_any_one_byte_changes_a_folders_revision(model):
    rng, seen = random.Random(1), {revision(model)}
    for path in sorted(path for path in model.rglob("*.*") if path.stat().st_size == SIZE):
        for position in (rng.randrange(SIZE), SIZE - 1):
            flip(path, position)
            seen.add(revision(model))
    assert len(seen) == 15


def test_a_model_in_one_file_is_compared_too(model):
    before = revision(model / "d.gguf")
    flip(model / "d.gguf", 1_234_567)
    assert revision(model / "d.gguf") != before


def test_a_copy_with_other_notes_has_the_same_revision(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / "README.md").write_text("A copy.")
    assert revision(copy) == revision(model)
