"""Our renderer over a model's real processor, with no engine."""

import contextlib
import copy
from types import SimpleNamespace

from vllm.renderers import renderer_from_config

from pdserve.worker.media.fetch import _inline
from pdserve_engine.budget import Claimant
from pdserve_engine.config import EngineConfig
from pdserve_engine.memory import MediaMemory
from pdserve_engine.process import device
from pdserve_engine.types import Request
from pdserve_engine.vllm.media.decoding import RequestMedia
from pdserve_engine.vllm.media.turns import Pools, Turns
from pdserve_engine.vllm.media.video.reading import Options
from pdserve_engine.vllm.rendering.renderer import VllmRenderer
from pdserve_engine.vllm.startup import environment, settings
from scripts.samples import user


def request_media(items, fit=None):
    return RequestMedia(
        items, Turns(Pools(), MediaMemory(0), Claimant("", contextlib.AsyncExitStack())), Options(), fit
    )


def renderer_for(model, monkeypatch, memory=None):
    for variable, value in {**environment.for_device(device.detect()), "VLLM_MEDIA_CONNECTOR": "pdserve"}.items():
        monkeypatch.setenv(variable, value)
    flags = ["--max-model-len=8192", "--enforce-eager"]
    found = settings.resolve(EngineConfig(role="prefill", model=str(model), kv_port=1, flags=flags), device.detect())
    config = found.resolved
    llm = SimpleNamespace(vllm_config=config, model_config=config.model_config, renderer=renderer_from_config(config))
    return VllmRenderer(llm, found.args, memory or MediaMemory(1 << 30))


async def render(renderer, parts, dialect="chat", **fields):
    """The prompt, and how many of its items were processed."""
    fields, processed = {"messages": user("Hi", *copy.deepcopy(parts)), **fields}, []
    reading = await renderer.read(Request(dialect, fields))
    files = [_inline(item.modality, item.source) for item in reading.media]
    method = renderer.render if dialect == "chat" else renderer.inspect
    return await method(reading, files, lambda: processed.append(1)), len(processed)
