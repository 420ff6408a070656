"""Tiny models with random weights, for the tests, the benchmark and the chaos run.

They are the real architectures, so positions, media and KV behave as they do at full size. Large initial weights
make the output depend on every position, so that a wrong one changes the tokens.
"""

import fcntl
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_ROOT = _HERE.parent.parent


def built(*names: str) -> list[Path]:
    """The folders of these models of `__main__`. Another process builds them, which keeps torch out of the caller's."""
    recipes = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.py")))
    cache = _ROOT / "out" / "models" / hashlib.sha256(recipes).hexdigest()[:8]
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if missing := [name for name in names if not (cache / name).exists()]:
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                subprocess.run([sys.executable, "-m", __name__, scratch, *missing], cwd=_ROOT, check=True)
                for name in missing:
                    Path(scratch, name).rename(cache / name)
    return [cache / name for name in names]


def qwen3_vl() -> Path:
    return built("Qwen3-VL-random")[0]


def qwen2_audio() -> Path:
    """Its tokenizer falls back to bytes, as SentencePiece ones do."""
    return built("Qwen2-Audio-random")[0]
