"""The plain servers' chunk size: how many tokens they compute in one step. They read it from a file."""

from collections.abc import Mapping
from pathlib import Path

SIZES = (256, 512, 1024, 2048, 8192)
VARIABLE = "BENCH_CHUNK_FILE"


def file(out: Path) -> Path:
    return (out / "logs" / "chunk-tokens").resolve()


def choose(out: Path, tokens: int) -> None:
    # A server must never read half of the file.
    (draft := file(out).with_suffix(".new")).write_text(str(tokens))
    draft.replace(file(out))


def ranked(scores: Mapping[int, float]) -> list[int]:
    """The sizes, best first. Of equal ones the smaller comes first, since it keeps gaps shorter."""
    return sorted(scores, key=lambda size: (-scores[size], size))
