"""Resolves a worker's flags against its model, before any weights are loaded."""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.config import ECTransferConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.transformers_utils.utils import maybe_model_redirect
from vllm.usage.usage_lib import UsageContext

from pdserve_engine.config import EngineConfig, Hosts, is_loopback
from pdserve_engine.errors import SetupError, unsupported
from pdserve_engine.process.device import Device
from pdserve_engine.vllm import cpu
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.compat.core import embeddings
from pdserve_engine.vllm.startup import environment, flags, hub, kv_cost, stores

_GUARD = "pdserve_engine.vllm.compat.core.guard"


@dataclass(frozen=True)
class Settings:
    """All that an engine, or one host's share of it, is started from."""

    config: EngineConfig
    on: Device
    args: argparse.Namespace
    resolved: VllmConfig
    hosts: Hosts
    media_memory_bytes: int
    folder: stores.FolderSettings | None
    notes: Sequence[str]
    """What the user should know of these settings, in one line each."""
    problems: Sequence[str]
    """In a dry run, the flags that were refused. The rest is resolved without them."""

    @property
    def gpus(self) -> int:
        """How many GPUs this host must have. It is 0 on a CPU, and under Ray, which finds its own."""
        parallel = self.resolved.parallel_config
        if self.on == "cpu" or parallel.use_ray or parallel.data_parallel_backend == "ray":
            return 0
        return int(parallel.data_parallel_size_local * parallel.local_world_size)


def resolve(config: EngineConfig, on: Device) -> Settings:
    parsed = flags.parse(config, on)
    try:
        return _resolve(parsed, config, on)
    except SetupError as error:
        raise SetupError(*parsed.problems, *error.args) from error


def _resolve(parsed: flags.Flags, config: EngineConfig, on: Device) -> Settings:
    args = parsed.args
    # The worker's own memory takes the place of vLLM's cache, in which an identity would overwrite a whole item.
    memory_bytes, args.mm_processor_cache_gb = int(args.mm_processor_cache_gb * (1 << 30)), 0
    if not envs.VLLM_USE_MODELSCOPE:
        hub.cache_listing(maybe_model_redirect(config.model), args.revision, args.hf_token)
    with flags.explained(f"cannot load {config.model}; check the model's name or folder, and the engine flags"):
        engine_args = AsyncEngineArgs.from_cli_args(args)
        model = engine_args.create_model_config()
        _check_model(model, args)
        if on == "cpu":
            cpu.fit(args, parsed.given, config.role, model)
        args.ec_transfer_config = _embeddings_config(args, model, config)
        if config.json_logs:
            args.logging_config = dataclasses.replace(engine_args.create_logging_config(), formatter="json")
        resolved = AsyncEngineArgs.from_cli_args(args).create_engine_config(
            UsageContext.OPENAI_API_SERVER, headless=args.headless
        )
    scheduler = "GuardedAsyncScheduler" if resolved.scheduler_config.async_scheduling else "GuardedScheduler"
    args.scheduler_cls = resolved.scheduler_config.scheduler_cls = f"{_GUARD}.{scheduler}"
    _check_effects(resolved, parsed)
    stores.check(resolved, config)
    folder = stores.add_folder(resolved, config)
    # A follower's ranks are started from the flags.
    args.kv_transfer_config, args.ec_transfer_config = resolved.kv_transfer_config, resolved.ec_transfer_config
    hosts = _hosts(resolved.parallel_config, args.headless, config)
    notes = [
        *flags.notes(parsed, config.role),
        *(kv_cost.notes(args, resolved) if on == "cuda" and config.role != "encode" else ()),
    ]
    return Settings(config, on, args, resolved, hosts, memory_bytes, folder, notes, parsed.problems)


def _embeddings_config(args: argparse.Namespace, model: Any, config: EngineConfig) -> ECTransferConfig | None:
    """An encoder gives embeddings, prefill takes them, and a worker with a folder does both."""
    # Adapters that change the encoder make embeddings their own, and Ray's first executor refuses the connector.
    on_ray = "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
    possible = model.supports_multimodal_inputs and not (args.enable_tower_connector_lora or on_ray)
    if config.role == "encode":
        if not possible:
            raise SetupError(
                "an encoder needs a model that takes media, and runs without Ray or --enable-tower-connector-lora"
            )
        return embeddings.settings("ec_producer")
    if possible and config.kv_cache_dir:
        return embeddings.settings("ec_both")
    return embeddings.settings("ec_consumer") if possible and config.role == "prefill" else None


def _check_effects(resolved: VllmConfig, parsed: flags.Flags) -> None:
    """Refuses the flags that vLLM would drop for this model in silence."""
    if flags.reorders_by_cache(parsed.args) and not resolved.cache_config.enable_prefix_caching:
        raise unsupported("cache_aware_admission_window", "it needs the prefix cache, which is off")
    dropped = releases.installed().template_kwargs_by_mode and resolved.model_config.tokenizer_mode != "cohere"
    if dropped and "cohere_format" in parsed.changed:
        raise unsupported("cohere_format", "only --tokenizer-mode cohere reads it")


def _check_model(model: Any, args: argparse.Namespace) -> None:
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise SetupError(f"cannot serve {args.model}: choose a decoder-only model that generates text")
    if model.is_hybrid or model.is_attention_free:
        if args.pipeline_parallel_size > 1:
            raise unsupported("pipeline_parallel_size", "NIXL cannot pull a recurrent state from pipeline stages")
        if os.environ.get(environment.CONV_STATE_LAYOUT) != "DS":
            raise SetupError(
                f"NIXL moves a recurrent state only in the DS layout: unset {environment.CONV_STATE_LAYOUT}"
            )


def _hosts(parallel: Any, headless: bool, config: EngineConfig) -> Hosts:
    # The first host of a data-parallel rank runs its scheduler, which listens on the rank's KV port.
    first = parallel.data_parallel_rank
    ranks = range(first, first + (0 if parallel.node_rank_within_dp else parallel.data_parallel_size_local))
    serves = not parallel.node_rank_within_dp and (first == 0 or parallel.local_engines_only)
    if not (serves or headless):
        raise SetupError("only a worker's first host serves requests: add --headless on this one")
    # With an outside balancer each data-parallel rank is a worker of its own, and Ray watches its own hosts.
    shares_ranks = parallel.data_parallel_size_local < parallel.data_parallel_size
    if shares_ranks and not parallel.local_engines_only and parallel.data_parallel_backend == "mp":
        leader = parallel.data_parallel_master_ip
    elif parallel.nnodes_within_dp > 1 and parallel.data_parallel_size == 1:
        leader = parallel.master_addr
    elif parallel.nnodes_within_dp > 1:
        raise unsupported("nnodes", "a data-parallel rank that is a worker of its own has to fit on one host")
    elif headless:
        raise SetupError("--headless needs a worker that spans hosts: add --nnodes or --data-parallel-size-local")
    else:
        if shares_ranks and parallel.local_engines_only:
            _join(parallel.data_parallel_master_ip, config)
        return Hosts(ranks)
    if headless and serves and parallel.nnodes > 1:
        raise SetupError("--node-rank 0 serves the worker's requests: drop --headless")
    _join(leader, config)
    return Hosts(ranks, leader, headless)


def _join(first_host: str, config: EngineConfig) -> None:
    """Lets this host's ranks reach the other hosts' ranks, whether they make up one worker or several."""
    if is_loopback(config.kv_host) and not is_loopback(first_host):
        raise SetupError("other hosts cannot reach this one on loopback: give --host or --kv-host")
    environment.reach_other_hosts(config.kv_host)
