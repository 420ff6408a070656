"""Reads vLLM's command-line flags, and refuses those that a worker cannot honour."""

import argparse
import contextlib
import json
import math
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from pdserve_engine.config import EngineConfig, Role
from pdserve_engine.errors import SetupError, flag_of, gathering, refusal, refuse_all
from pdserve_engine.process.device import Device
from pdserve_engine.vllm import cpu
from pdserve_engine.vllm.compat import kernels, releases
from pdserve_engine.vllm.compat.front import cli_args
from pdserve_engine.vllm.startup import refused
from pdserve_engine.vllm.startup.connector_flags import connector_config

# The flags of `vllm serve` that shape answers. Most of its other flags configure its own HTTP server.
RENDERING_FLAGS = (
    "anthropic_disabled_thinking_effort",
    "chat_template",
    "chat_template_content_format",
    "cohere_format",
    "default_chat_template_kwargs",
    "enable_auto_tool_choice",
    "exclude_tools_when_tool_choice_none",
    "response_role",
    "tool_call_parser",
    "tool_parser_plugin",
    "tool_strict_level",
    "trust_request_chat_template",
    "trust_request_mm_kwargs",
    *releases.installed().renderer_flags,
)
# The worker that first renders a request tells the router of these flags, so paired workers need not agree on them.
_REPLY_FLAGS = (
    "enable_force_include_usage",
    "enable_prompt_tokens_details",
    "fingerprint_mode",
    "fingerprint_value",
    "return_tokens_as_token_ids",
)
HONOURED = (*RENDERING_FLAGS, *_REPLY_FLAGS, "headless", "lora_modules")
"""The flags outside the engine's own that a worker reads."""


@dataclass(frozen=True)
class Flags:
    """vLLM's settings, with the worker's defaults under them."""

    args: argparse.Namespace
    given: frozenset[str]
    """The settings that the user named, on the command line or in a `--config` file."""
    changed: frozenset[str]
    """The named settings that are not at vLLM's default."""
    unknown: Sequence[str]
    """The words that vLLM does not know."""
    defaults: Mapping[str, Any]
    """vLLM's own default for each setting."""
    problems: Sequence[str] = ()
    """In a dry run, the refusals so far. Each refused setting is back at its default."""


def setup_error(problem: str, error: Exception) -> SetupError:
    details = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
    return SetupError(f"{problem}: {' '.join(details.split())[:400]}")


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # vLLM, pydantic, YAML and the hub each raise their own kinds.
        raise setup_error(problem, error) from error


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    """Keeps the words that it does not know, so that they are refused along with all else."""

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message.splitlines()[0]} (engine flags are those of `vllm serve`)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        namespace, self.unknown = super().parse_known_args(args, namespace)
        return namespace, []

    def allow_negations(self, switches: Iterable[str]) -> None:
        """Adds a `--no-` form to each switch that lacks one, since a `--config` file's `false` arrives so."""
        for name in switches:
            if (flag := f"--no-{name.replace('_', '-')}") not in self._option_string_actions:
                self.add_argument(flag, dest=name, action="store_false", default=False)


def read(flags: Sequence[str]) -> Flags:
    """Reads the flags as `vllm serve` does, with no default or refusal of ours. The CLI has expanded `--config`."""
    parser = cli_args.make_arg_parser(_Parser(conflict_handler="resolve"))
    # vLLM's own type would insist on the settings that the role supplies.
    parser.add_argument("--kv-transfer-config", type=json.loads)
    plain = vars(parser.parse_args([])) | {"api_server_count": 1}
    parser.allow_negations(name for name, default in plain.items() if default is False)
    with explained("cannot read the engine flags"):
        args = parser.parse_args([*flags])
        # argparse keeps what a namespace holds unless a flag names it. Some flags append, so this is a list.
        unset: list[Any] = []
        named = vars(parser.parse_args([*flags], argparse.Namespace(**dict.fromkeys(vars(args), unset))))
    if not args.model_tag:
        del named["model_tag"]
    given = frozenset(name for name, value in named.items() if value is not unset)
    changed = frozenset(name for name in given if getattr(args, name) != plain[name])
    return Flags(args, given, changed, parser.unknown, plain)


def why_refused(name: str) -> str | None:
    """The reason why a worker refuses this setting, or None if it accepts it."""
    if name in (*HONOURED, *refused.ALWAYS_SO, *refused.REPLACED):
        return None
    otherwise = None if name in AsyncEngineArgs.__dataclass_fields__ else refused.OTHERWISE
    return (refused.REASONS | refused.TAKEN_EARLIER).get(name, otherwise)


def refusals(flags: Flags, role: Role) -> list[str]:
    """One line for each flag that a worker of this role cannot honour."""
    # Values are left out, since one may be a key.
    strangers = [word.partition("=")[0] for word in flags.unknown if word.startswith("-")]
    problems = [f"{flag} is not a flag of pdserve or of `vllm serve`" for flag in strangers]
    if "model" in flags.given or (not strangers and (flags.unknown or "model_tag" in flags.given)):
        problems.append("a word belongs to no flag: give the model once, straight after the command")
    return problems + [refusal(name, reason) for name, reason in _refused_settings(flags, role)]


def _refused_settings(flags: Flags, role: Role) -> Iterator[tuple[str, str]]:
    args = flags.args
    yield from ((name, reason) for name in sorted(flags.changed - {"model_tag"}) if (reason := why_refused(name)))
    if not 0 <= args.mm_processor_cache_gb < math.inf:
        yield "mm_processor_cache_gb", "it must be 0 or more"
    if args.node_rank and args.nnodes == 1:
        yield "node_rank", "it needs --nnodes"
    if "api_server_count" in flags.changed and args.api_server_count < 1 and not args.headless:
        yield "api_server_count", "for a host that serves no requests, use --headless"
    yield from _unfit_for_role(flags, role)


def _replaced(flags: Flags, role: Role) -> dict[str, str]:
    by_role = {"decode": refused.REPLACED_ON_DECODE, "encode": refused.REPLACED_ON_ENCODE}
    reasons = refused.REPLACED | by_role.get(role, {})
    return {name: reasons[name] for name in sorted(flags.changed & reasons.keys())}


def notes(flags: Flags, role: Role) -> list[str]:
    """One line for each accepted flag that does not do all that it does in `vllm serve`."""
    lines = [f"{flag_of(name)} has no effect: {reason}" for name, reason in _replaced(flags, role).items()]
    partly = sorted(flags.changed & refused.PARTLY.keys())
    return lines + [f"{flag_of(name)} works differently: {refused.PARTLY[name]}" for name in partly]


def reorders_by_cache(args: argparse.Namespace) -> bool:
    """Whether vLLM is to admit cached prompts first. Releases before 0.34 have no such flag."""
    return bool(vars(args).get("cache_aware_admission_window"))


def _our_defaults(args: argparse.Namespace, config: EngineConfig, on: Device) -> dict[str, Any]:
    # With vLLM's one default seed, both legs of an answer would draw the same random numbers. The hosts of one
    # worker have to draw the same ones.
    defaults: dict[str, Any] = {"seed": 1 + (config.role == "decode") if args.nnodes > 1 else secrets.randbits(31)}
    # A resumed request keeps its first arrival as its priority, so the oldest always advances.
    # vLLM's scheduler looks for cached prompts only under its other policy.
    defaults["scheduling_policy"] = "fcfs" if reorders_by_cache(args) else "priority"
    return defaults | (cpu.DEFAULTS if on == "cpu" else kernels.settings())


def parse(config: EngineConfig, on: Device) -> Flags:
    flags = read(config.flags)
    args, problems = flags.args, refusals(flags, config.role)
    unused = dict(_refused_settings(flags, config.role)) | _replaced(flags, config.role)
    vars(args).update({name: flags.defaults[name] for name in unused})
    vars(args).update(
        {name: value for name, value in _our_defaults(args, config, on).items() if name not in flags.given}
    )
    given, args.kv_transfer_config = args.kv_transfer_config, None
    if config.role != "encode":
        with gathering(problems), explained("--kv-transfer-config is wrong"):
            args.kv_transfer_config = connector_config(given or {}, args, config, on)
    args.kv_offloading_size = None  # vLLM would put its connector in the place of ours.
    args.model, args.otlp_traces_endpoint = config.model, config.otlp_endpoint
    with gathering(problems), explained("the flags are wrong"):
        cli_args.validate_parsed_serve_args(args)
    with gathering(problems), explained("the parser flags are wrong"):
        _load_parsers(args)
    if args.data_parallel_multi_port_external_lb:
        # vLLM gives each rank a port so that a balancer can choose by cache and load. A worker chooses for itself.
        args.data_parallel_multi_port_external_lb, args.data_parallel_hybrid_lb = False, True
    if not config.dry_run:
        refuse_all(problems)
    return replace(flags, problems=problems)


def _unfit_for_role(flags: Flags, role: Role) -> Iterator[tuple[str, str]]:
    args, release = flags.args, releases.installed()
    if role == "encode":
        for name in ("data_parallel_size", "pipeline_parallel_size", "nnodes"):
            if getattr(args, name) > 1:
                yield name, "an encoder takes one host and one stage; start several encoders instead"
        return
    if role == "prefill":
        if reorders_by_cache(args) and args.scheduling_policy != "fcfs":
            yield "cache_aware_admission_window", "vLLM applies it only under --scheduling-policy fcfs"
        if args.pipeline_parallel_size > 1 and not release.pipeline_prefill:
            yield "pipeline_parallel_size", f"NIXL cannot pull KV from pipeline stages in vLLM {release}; use -tp"
        return
    if args.pipeline_parallel_size > 1:
        yield "pipeline_parallel_size", "NIXL cannot load KV into a pipeline-parallel decode engine; use -tp"
    if args.prefill_context_parallel_size > 1:
        yield "prefill_context_parallel_size", "NIXL allows it only on prefill; give it to `pdserve prefill` alone"
    if "scheduling_policy" in flags.given and args.scheduling_policy != "priority":
        yield "scheduling_policy", "decode needs the priority policy, so that resumed requests advance; leave it out"


def _load_parsers(args: argparse.Namespace) -> None:
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    if args.tool_call_parser:
        ToolParserManager.get_tool_parser(args.tool_call_parser)
    if args.reasoning_parser:
        ReasoningParserManager.get_reasoning_parser(args.reasoning_parser)
