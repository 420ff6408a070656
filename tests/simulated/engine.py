"""vLLM's real engine core and our scheduler, over a model and a link that are made up."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import MagicMock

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
from scripts import models

TOKEN = 7


def resolve(role, *flags, model="Qwen3-VL-random"):
    (folder,) = models.built(model)
    flags = ["--dtype=bfloat16", "--max-model-len=1024", *flags]
    return launch.resolve(EngineConfig(role=role, model=str(folder), kv_port=5600, flags=flags))


def _layers(config):
    """What the model's attention layers would report, in the form of 0.32 and in that of 0.35."""
    shape = {"block_size": config.cache_config.block_size, "num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
    window = config.model_config.get_sliding_window()
    if hasattr(managers.FullAttentionManager, "layer_config"):
        spec = specs.AttentionSpec(**shape)
        full = managers.FullAttentionManager.layer_config(spec)
        sliding = window and managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    else:
        full = specs.FullAttentionSpec(**shape)
        sliding = window and specs.SlidingWindowSpec(**shape, sliding_window=window)
    return [{"model.layers.0.attn": full} | ({"model.layers.1.attn": sliding} if window else {})]


def _done(value):
    (future := Future()).set_result(value)
    return future


class Engine:
    def __init__(self, settings):
        self.config = config = settings.resolved
        self.link_is_up = True
        self.loading = set()
        self.loads = {}
        """The blocks that each request's load writes, by cache group."""
        self.encoded = []
        self.outputs = {}
        executor = MagicMock(execute_model=self._execute, sample_tokens=lambda *_, **__: _done(self._output))
        executor.get_kv_cache_specs.return_value = executor.get_kv_cache_layer_configs.return_value = _layers(config)
        executor.get_supported_kv_cache_layouts.return_value = [["LBHNC"]]
        executor.determine_available_memory.return_value = [1 << 30]
        executor.get_kv_connector_handshake_metadata.return_value = executor.compile_or_warm_up_model.return_value = []
        executor.extensible_kv_cache_unsupported_reason.return_value = None
        config.cache_config.enable_extensible_kv_cache = False
        self.core = EngineCore(config, lambda _: executor, True)
        self.scheduler = self.core.scheduler

    def _execute(self, step, **_):
        self.encoded += step.scheduled_encoder_inputs
        for name, load in step.kv_connector_metadata.reqs_to_recv.items():
            if load.awaiting_kvs:
                self.loading.add(name)
                self.loads[name] = load.local_block_ids
        loaded, self.loading = (self.loading, set()) if self.link_is_up else (set(), self.loading)
        names = list(step.num_scheduled_tokens)
        fields = {
            "req_ids": names,
            "req_id_to_index": {name: index for index, name in enumerate(names)},
            "sampled_token_ids": [[] if self.scheduler.requests[name].is_prefill_chunk else [TOKEN] for name in names],
            "kv_connector_output": KVConnectorOutput(finished_recving=loaded),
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
    def usage(self):
        return self.scheduler.kv_cache_manager.usage
