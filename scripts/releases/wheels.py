"""vLLM's official wheels, which are built for CUDA."""

import re
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.releases.folders import ReleaseError, cached, install, installed_version, uv_pip

# What a release's Python does not import without. Its other requirements are CUDA's, or near enough to ours.
_IMPORTED = {"compressed-tensors", "meteorjson", "orjson", "xgrammar"}


def official(version: str | None) -> Path:
    """That release's wheel, or with None the newest. Its Python imports here, and its kernels need not load."""
    release = checked(_newest() if version is None else version)
    return cached(release, lambda folder: unpack(release, folder))


def checked(version: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+[.a-z0-9]*", version):
        raise ReleaseError(f"name a vLLM release in full, as in 0.36.0, not {version!r}")
    return version


def unpack(version: str, folder: Path) -> None:
    install(folder, f"vllm=={version}")
    (wheel,) = metadata.distributions(name="vllm", path=[str(folder)])
    if lacking := [line for line in wheel.requires or () if _lacking(Requirement(line))]:
        install(folder, *lacking)


def _lacking(requirement: Requirement) -> bool:
    if canonicalize_name(requirement.name) not in _IMPORTED:
        return False
    have = installed_version(requirement.name)
    return have is None or have not in requirement.specifier


def _newest() -> str:
    flags = ["--no-deps", "--no-header", "--no-annotate", "--refresh-package=vllm"]
    return uv_pip("find the newest vLLM", "compile", "-", *flags, stdin="vllm").strip().removeprefix("vllm==")
