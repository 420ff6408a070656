"""The vLLM releases that we support, and how they differ. Imports neither vLLM nor torch."""

from dataclasses import dataclass, replace
from functools import cache

from pdserve_engine.errors import SetupError
from pdserve_engine.process import device


@dataclass(frozen=True)
class Release:
    """One minor release of vLLM, with all of its patch releases."""

    series: tuple[int, int]
    cli_args: str
    """The module that defines the flags of `vllm serve`."""
    renderer_flags: tuple[str, ...] = ()
    """The flags, added after 0.32, that the renderer takes under their own names."""
    first_runner: bool = True
    """The release still has vLLM's first model runner."""
    pipeline_prefill: bool = False
    """NIXL can pull KV from a pipeline-parallel engine."""
    effort_resolver: bool = False
    """A class of its own finds the reasoning effort for a Messages request that turns thinking off."""
    marks_cut_responses: bool = False
    """At the token limit, a response's last item and last event say "incomplete"."""
    limits_decoded_bytes: bool = False
    """A variable limits the bytes that one request's media decodes to."""
    masks_cpu_lora: bool = False
    """The CPU's LoRA kernels leave the base model's tokens alone."""
    early_cache_usage: bool = False
    """The first event of a Messages stream counts the cached tokens."""
    tool_search: bool = False
    """A response may ask its caller to search for tools."""
    template_kwargs_by_mode: bool = False
    """`--cohere-format` reaches the template only if vLLM is told the tokenizer's mode."""
    template_config: bool = False
    """The engine's renderer holds the template settings, and no handler takes them."""
    grouped_regions: bool = False
    """NIXL's agent metadata describes each cache group's memory apart."""
    group_metadata_class: bool = False
    """The engine describes its cache groups with a dataclass, not with a dictionary."""
    lazy_promotions: bool = False
    """A secondary tier asks for a load's place in RAM itself."""
    compile_factors: bool = False
    """A config gives what affects its computation, and no longer a hash of that."""
    device_runtimes: bool = False
    """A platform registers how it copies KV to RAM."""

    def __str__(self) -> str:
        return ".".join(map(str, self.series))


_0_32 = Release((0, 32), "vllm.entrypoints.launchers.cli_args")
_0_33 = replace(
    _0_32,
    series=(0, 33),
    cli_args="vllm.entrypoints.common.cli_args",
    renderer_flags=("reasoning_effort_map",),
    effort_resolver=True,
    marks_cut_responses=True,
    limits_decoded_bytes=True,
    masks_cpu_lora=True,
)
_0_34 = replace(_0_33, series=(0, 34), first_runner=False, early_cache_usage=True, compile_factors=True)
_0_35 = replace(_0_34, series=(0, 35), pipeline_prefill=True, tool_search=True, template_kwargs_by_mode=True)
_0_36 = replace(
    _0_35,
    series=(0, 36),
    template_config=True,
    grouped_regions=True,
    group_metadata_class=True,
    lazy_promotions=True,
    device_runtimes=True,
)

SUPPORTED = (_0_32, _0_33, _0_34, _0_35, _0_36)
SPAN = f"{SUPPORTED[0]} to {SUPPORTED[-1]}"


def _series() -> tuple[int, ...]:
    return tuple(map(int, device.vllm_version().split(".")[:2]))


@cache
def installed() -> Release:
    """The installed release, or the nearest supported one if the installed release is not supported."""
    series = _series()
    return next((release for release in reversed(SUPPORTED) if release.series <= series), SUPPORTED[0])


def require_supported() -> None:
    if _series() not in [release.series for release in SUPPORTED]:
        raise SetupError(f"vLLM {device.vllm_version()} is not supported: install {SPAN}, or pass --any-vllm-version")
