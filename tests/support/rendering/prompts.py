"""A worker's renderer on vLLM's real classes, with no engine behind it."""

import copy
import functools
import json
from types import SimpleNamespace

import pytest
from vllm.renderers import renderer_from_config

from pdserve.worker.media.fetch import _inline
from pdserve_engine.config import EngineConfig
from pdserve_engine.memory import MediaMemory
from pdserve_engine.process import device
from pdserve_engine.types import Request
from pdserve_engine.vllm import failures
from pdserve_engine.vllm.rendering.renderer import VllmRenderer
from pdserve_engine.vllm.startup import environment, settings

TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
_NEEDED = {"messages": {"model": "m", "max_tokens": 9}, "count_tokens": {"model": "m"}}


@pytest.fixture(scope="module", autouse=True)
def worker_environment():
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in {**environment.for_device(device.detect()), "VLLM_MEDIA_CONNECTOR": "pdserve"}.items():
            patch.setenv(variable, value)
        yield


@functools.cache
def _settings(model, *flags):
    flags = ["--max-model-len=4096", "--enforce-eager", *flags]
    return settings.resolve(EngineConfig(role="prefill", model=str(model), kv_port=1, flags=flags), device.detect())


class Prompts:
    def __init__(self, model, *flags, template=None):
        found = _settings(model, *flags)
        config, args = found.resolved, copy.copy(found.args)
        args.chat_template = template
        self.config, renderer = config, renderer_from_config(config)
        llm = SimpleNamespace(vllm_config=config, model_config=config.model_config, renderer=renderer)
        self.renderer, self.tokenizer = VllmRenderer(llm, args, MediaMemory(1 << 28)), renderer.get_tokenizer()

    async def read(self, dialect, **fields):
        with failures.typed():
            return await self.renderer.read(Request(dialect, json.loads(json.dumps(_NEEDED.get(dialect, {}) | fields))))

    async def render(self, dialect, **fields):
        """The prompt, or only its tokens for a dialect that generates nothing."""
        reading = await self.read(dialect, **fields)
        files = [_inline(item.modality, item.source) for item in reading.media]
        method = self.renderer.inspect if dialect in ("tokenize", "count_tokens") else self.renderer.render
        with failures.typed():
            return await method(reading, files, lambda: None)

    async def text(self, dialect, **fields):
        return self.tokenizer.decode((await self.render(dialect, **fields)).token_ids)
