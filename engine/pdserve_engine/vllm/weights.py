"""Names a model's weights, so that workers which have different ones never pair."""

import functools
import hashlib
import json
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from pdserve_engine.envelope import digest

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
_SETTINGS = (".json", ".jinja", ".py")
_FILES_AT_ONCE = 8
_DRAFTERS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files(model: Path) -> Sequence[Path]:
    """A folder's own files, and those in its subfolders that an index of shards names."""
    if not model.is_dir():
        return [model] * model.is_file()
    files = {path for path in model.iterdir() if path.suffix in (*_WEIGHTS, *_SETTINGS)}
    for index in model.glob("*.index.json"):
        files |= {model / name for name in json.loads(index.read_bytes()).get("weight_map", {}).values()}
    return sorted(filter(Path.is_file, files))


class Revision:
    """A hub model's commit, or a digest of every byte of a local model.

    The files are read in the background while the engine loads them too, so the page cache serves one of the two.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._files = _files(Path(name))
        # Unlike an executor's threads, these do not keep a worker that failed to start from exiting.
        threads = ThreadPool(_FILES_AT_ONCE)
        self._digests = threads.map_async(file_digest, self._files, chunksize=1)
        threads.close()

    def wait(self) -> str:
        if self._files:
            named = zip(self._files, self._digests.get(), strict=True)
            return digest(json.dumps([(path.name, found) for path, found in named]).encode())[:16]
        try:
            cached = try_to_load_from_cache(self._name, "config.json", revision=self._revision)
        except ValueError:  # The model's name is not a valid name on the hub.
            cached = None
        return Path(cached).parent.name if isinstance(cached, str) else str(self._revision)


_revision = functools.cache(Revision)


def of_model(config: Any) -> Revision:
    """The revision of a `VllmConfig`'s model. The first call starts to read the files, so it precedes the engine."""
    return _revision(config.model_config.model, config.model_config.revision)


def of_drafter(config: Any) -> Revision | None:
    """The drafter's revision, or None unless the engine has a drafter that keeps KV."""
    speculative = config.speculative_config
    if not speculative or speculative.method in _DRAFTERS_WITHOUT_KV:
        return None
    draft = speculative.draft_model_config
    return of_model(config) if draft.model == config.model_config.model else _revision(draft.model, draft.revision)
