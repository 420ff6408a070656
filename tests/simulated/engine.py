"""vLLM's real engine core and our scheduler, over a model and a link that are made up."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import DEFAULT, MagicMock

import msgspec
import torch
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from pdserve_engine.config import EngineConfig
from pdserve_engine.vllm import launch
from pdserve_engine.vllm.compat.front import CacheGroup
from pdserve_engine.vllm.kv_cache import KvCache
from scripts import models

TOKEN = 7


def resolve(role, *flags, model="Qwen3-VL-random", **own):
    (folder,) = models.built(model)
    flags = ["--dtype=bfloat16", "--max-model-len=1024", *flags]
    return launch.resolve(EngineConfig(role=role, model=str(folder), kv_port=5600, flags=flags, **own))


def _layer(config, kind):
    """What a layer of this kind would report, in the form of 0.32 or in the later one."""
    model, cache = config.model_config, config.cache_config
    later = hasattr(managers.FullAttentionManager, "layer_config")
    shape = {"block_size": cache.block_size, "num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
    if kind == "state":
        block_size = cache.block_size if cache.enable_prefix_caching else model.max_model_len
        state = {"block_size": block_size, "shapes": ((cache.block_size, 2 * 64),), "dtypes": (torch.bfloat16,)}
        if not later:
            return specs.MambaSpec(**state, mamba_cache_mode=cache.mamba_cache_mode)
        caching = cache.enable_prefix_caching
        return managers.MambaManager.layer_config(specs.MambaSpec(**state), enable_prefix_caching=caching)
    name, params = {
        "full": ("FullAttention", {}),
        "window": ("SlidingWindow", {"sliding_window": model.get_sliding_window()}),
        "chunk": ("ChunkedLocalAttention", {"attention_chunk_size": model.attention_chunk_size}),
    }[kind]
    if later:
        return getattr(managers, f"{name}Manager").layer_config(specs.AttentionSpec(**shape), **params)
    return getattr(specs, f"{name}Spec")(**shape, **params)


def _layers(config, kinds):
    kinds = kinds or ["full", *["window"] * bool(config.model_config.get_sliding_window())]
    return [{f"model.layers.{number}.attn": _layer(config, kind) for number, kind in enumerate(kinds)}]


def _done(value):
    (future := Future()).set_result(value)
    return future


def _collective_rpc(method, *_, **__):
    """An engine that stores embeddings has its ranks measure their width."""
    return [{"image": 64}] if getattr(method, "__name__", "") == "_measure_on_worker" else DEFAULT


class Engine:
    def __init__(self, settings, layers=()):
        """`layers` has the kind of each layer. Without it, there is one of each kind of attention in the model."""
        self.config = config = settings.resolved
        self.link_is_up = True
        self.loading = set()
        self.loads = {}
        """The blocks that each request's load writes, by cache group."""
        self.encoded = []
        self.outputs = {}
        self.stats = None
        executor = MagicMock(execute_model=self._execute, sample_tokens=lambda *_, **__: _done(self._output))
        layers = _layers(config, layers)
        executor.get_kv_cache_specs.return_value = executor.get_kv_cache_layer_configs.return_value = layers
        executor.get_supported_kv_cache_layouts.return_value = [["LBHNC"]]
        executor.determine_available_memory.return_value = [1 << 30]
        executor.get_kv_connector_handshake_metadata.return_value = executor.compile_or_warm_up_model.return_value = []
        executor.collective_rpc.side_effect = _collective_rpc
        executor.extensible_kv_cache_unsupported_reason.return_value = None
        config.cache_config.enable_extensible_kv_cache = False
        self.core = EngineCore(config, lambda _: executor, True)
        self.scheduler = self.core.scheduler

    def has_arrived(self, name):
        return self.link_is_up

    def _connector_output(self, metadata):
        for name, load in metadata.reqs_to_recv.items() if metadata else ():
            if load.awaiting_kvs:
                self.loading.add(name)
                self.loads[name] = load.local_block_ids
        loaded = set(filter(self.has_arrived, sorted(self.loading)))
        self.loading -= loaded
        return KVConnectorOutput(finished_recving=loaded) if loaded else None

    def _execute(self, step, **_):
        self.encoded += step.scheduled_encoder_inputs
        names = list(step.num_scheduled_tokens)
        fields = {
            "req_ids": names,
            "req_id_to_index": {name: index for index, name in enumerate(names)},
            "sampled_token_ids": [[] if self.scheduler.requests[name].is_prefill_chunk else [TOKEN] for name in names],
            "kv_connector_output": self._connector_output(step.kv_connector_metadata),
        }
        known = ModelRunnerOutput.__dataclass_fields__
        self._output = ModelRunnerOutput(**{name: value for name, value in fields.items() if name in known})
        return _done(self._output)

    def add(self, name, token_ids, max_tokens, transfer, media=None, priority=0, grammar=None, **extra):
        """`grammar` is the future of a constraint that is being compiled."""
        params = SamplingParams(
            max_tokens=max_tokens,
            ignore_eos=True,
            extra_args={"kv_transfer_params": transfer, **extra},
            structured_outputs=grammar and StructuredOutputsParams(regex="a+"),
        )
        hasher = self.core.request_block_hasher
        request = Request(
            name, list(token_ids), params, None, mm_features=media, priority=priority, block_hasher=hasher
        )
        if grammar:
            request.structured_output_request.grammar = grammar
        self.outputs[name] = SimpleNamespace(tokens=0, finish=None, reason=None, transfer=None)
        self.core.add_request(request)

    def step(self, times=1):
        for _ in range(times):
            for batch in (self.core.step_fn()[0] or {}).values():
                self.stats = batch.scheduler_stats or self.stats
                for output in batch.outputs:
                    seen = self.outputs[output.request_id]
                    seen.tokens += len(output.new_token_ids)
                    if output.finish_reason is not None:
                        seen.finish, seen.reason = str(output.finish_reason), output.stop_reason
                        seen.transfer = msgspec.to_builtins(output.kv_transfer_params)

    def step_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.step()
        raise AssertionError(f"it did not happen: {self.outputs}")

    def run(self):
        """Until every request has ended."""
        self.step_until(lambda: all(seen.finish for seen in self.outputs.values()))
        self.step(4)

    @property
    def kv_cache(self):
        return KvCache(self.config, msgspec.convert(self.core.get_kv_cache_group_metadata(), list[CacheGroup]))

    @property
    def blocks(self):
        """One block of the pool is never given out."""
        return self.config.cache_config.num_gpu_blocks - 1

    @property
    def usage(self):
        return self.scheduler.kv_cache_manager.usage
