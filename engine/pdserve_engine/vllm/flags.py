"""Turns vLLM's command-line flags into its configuration, with what disaggregation needs added."""

import argparse
import dataclasses
import secrets
from collections.abc import Callable
from typing import Any, NoReturn

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.transformers_utils.utils import maybe_model_redirect
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from pdserve_engine.config import EngineConfig
from pdserve_engine.device import Device
from pdserve_engine.errors import SetupError
from pdserve_engine.vllm import hub
from pdserve_engine.vllm.launch import CPU_DEFAULTS

# The flags of `vllm serve` that shape answers. Its others configure its own HTTP server.
RENDERING_FLAGS = (
    "chat_template",
    "chat_template_content_format",
    "default_chat_template_kwargs",
    "enable_auto_tool_choice",
    "exclude_tools_when_tool_choice_none",
    "tool_call_parser",
    "tool_parser_plugin",
    "tool_strict_level",
)
_ALSO_HONOURED = ("model_tag", "config", "enable_prompt_tokens_details")

_REFUSED = {
    "kv_transfer_config": "the worker sets the connector itself",
    "kv_offloading_size": "it replaces the NIXL connector",
    "ec_transfer_config": "prefill runs the encoder itself",
    "scheduler_cls": "the worker needs its own scheduler",
    "enable_lora": "LoRA adapters are not routed",
    "video_pruning_rate": "its positions come from embeddings that decode never has",
    "skip_tokenizer_init": "workers need the tokenizer",
    "enable_prompt_embeds": "requests cannot carry embeddings",
    "enable_mm_embeds": "requests cannot carry embeddings",
    "allowed_local_media_path": "workers read no local files",
    "allowed_media_domains": "use --allow-media-host",
    "headless": "a worker runs on one host; start a whole worker on each",
    "otlp_traces_endpoint": "set OTEL_EXPORTER_OTLP_ENDPOINT",
}


def _fail(message: str) -> NoReturn:
    raise SetupError(f"{message.splitlines()[0]} (engine flags are those of `vllm serve`)")


def _refuse(name: str, reason: str) -> NoReturn:
    raise SetupError(f"--{name.replace('_', '-')} is not supported: {reason}")


def parse(config: EngineConfig, on: Device) -> argparse.Namespace:
    parser = make_arg_parser(FlexibleArgumentParser(allow_abbrev=False))
    parser.error = _fail
    # With vLLM's fixed default, both legs of an answer would draw the same random numbers.
    parser.set_defaults(seed=secrets.randbits(31))
    if config.role == "decode":
        # A resumed request keeps its first arrival as its priority, so the oldest always advances.
        parser.set_defaults(scheduling_policy="priority", mm_processor_cache_gb=0)
    if on == "cpu":
        parser.set_defaults(**CPU_DEFAULTS)
    defaults = vars(parser.parse_args([]))
    args: argparse.Namespace = parser.parse_args([*config.flags])
    if args.model_tag or args.model != defaults["model"]:
        raise SetupError("give the model once, straight after the command")
    args.model = config.model

    given = [name for name, value in vars(args).items() if value != defaults.get(name)]
    known = {*AsyncEngineArgs.__dataclass_fields__, *RENDERING_FLAGS, *_ALSO_HONOURED}
    for name in given:
        if name in _REFUSED or name not in known:
            _refuse(name, _REFUSED.get(name, "it configures vLLM's own HTTP server"))
    if on == "cpu" and "worker_cls" in given:
        _refuse("worker_cls", "on a CPU the worker needs its own")
    if config.role == "decode":
        _check_for_decode(args, on)
    _checked(lambda: _load_parsers(args), "the parser or template flags are wrong")
    return args


def _check_for_decode(args: argparse.Namespace, on: Device) -> None:
    if args.pipeline_parallel_size > 1:
        _refuse("pipeline_parallel_size", "NIXL cannot load KV into a pipeline-parallel decode engine")
    if args.mm_processor_cache_gb:
        _refuse("mm_processor_cache_gb", "on decode, identities would overwrite the cached media")
    if args.scheduling_policy != "priority":
        _refuse("scheduling_policy", "decode needs the priority policy, so that resumed requests advance")
    if on == "cpu" and args.enable_chunked_prefill:
        _refuse("enable_chunked_prefill", "on a CPU decode worker, it lets a seeded request kill the engine")


def _load_parsers(args: argparse.Namespace) -> None:
    validate_parsed_serve_args(args)
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    if args.tool_call_parser:
        ToolParserManager.get_tool_parser(args.tool_call_parser)
    if args.reasoning_parser:
        ReasoningParserManager.get_reasoning_parser(args.reasoning_parser)


def setup_error(problem: str, error: Exception) -> SetupError:
    details = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
    return SetupError(f"{problem}: {' '.join(details.split())[:400]}")


def _checked(step: Callable[[], Any], problem: str) -> Any:
    try:
        return step()
    except Exception as error:  # vLLM, pydantic and the hub each raise their own kinds.
        raise setup_error(problem, error) from error


def engine_config(args: argparse.Namespace, config: EngineConfig, on: Device) -> VllmConfig:
    args.kv_transfer_config = KVTransferConfig(
        kv_connector="NixlConnector",
        kv_role="kv_producer" if config.role == "prefill" else "kv_consumer",
        kv_buffer_device=on,
        # Recomputing would need the media, which decode does not have.
        kv_load_failure_policy="fail",
        kv_connector_extra_config={"kv_lease_duration": config.lease_seconds},
    )
    args.otlp_traces_endpoint = config.otlp_endpoint
    if not envs.VLLM_USE_MODELSCOPE:
        hub.cache_listing(maybe_model_redirect(config.model), args.revision, args.hf_token)
    resolved = _checked(
        lambda: AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER),
        f"cannot load {config.model}; check the model's name or folder, and the engine flags",
    )
    model = resolved.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise SetupError(f"cannot serve {config.model}: choose a decoder-only model that generates text")
    if config.json_logs:
        resolved.logging_config = dataclasses.replace(resolved.logging_config, formatter="json")
    scheduler = "GuardedAsyncScheduler" if resolved.scheduler_config.async_scheduling else "GuardedScheduler"
    resolved.scheduler_config.scheduler_cls = f"pdserve_engine.vllm.guard.{scheduler}"
    return resolved
