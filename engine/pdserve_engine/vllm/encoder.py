"""An encoder's engine: vLLM with only the model's encoder, whose outputs come back to this process."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import zmq
import zmq.asyncio
from vllm.sampling_params import SamplingParams
from vllm.utils.network_utils import get_open_zmq_ipc_path
from vllm.v1.engine.async_llm import AsyncLLM

from pdserve_engine import progress
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.memory import MediaMemory
from pdserve_engine.types import Encoded, EngineLoad, LoadedMedia, ModelFacts, Request
from pdserve_engine.vllm import failures, pairing, running
from pdserve_engine.vllm.media import packing
from pdserve_engine.vllm.monitor import Monitor
from pdserve_engine.vllm.rendering.renderer import VllmRenderer
from pdserve_engine.vllm.startup.settings import Settings


class VllmEncoder(running.RunningLlm):
    def __init__(self, llm: AsyncLLM, settings: Settings, monitor: Monitor, socket: zmq.asyncio.Socket) -> None:
        super().__init__(llm, monitor)
        model = llm.model_config
        # Prefill remembers what it has been sent, so no item comes twice.
        self._renderer = VllmRenderer(llm, settings.args, MediaMemory(0, settings.config.pixel_budget))
        self._socket = socket
        self._awaited: dict[str, asyncio.Future[memoryview]] = {}
        self.facts = ModelFacts(
            model_names=settings.args.served_model_name or [settings.config.model],
            max_model_len=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            pairing=pairing.encoder_facts(llm.vllm_config, llm.renderer.get_tokenizer()),
            takes_pictures=running.takes_pictures(llm),
        )

    @classmethod
    async def start(cls, settings: Settings) -> "VllmEncoder":
        socket, monitor = zmq.asyncio.Context.instance().socket(zmq.PULL), Monitor(settings.config.stall_seconds)
        socket.bind(address := get_open_zmq_ipc_path())
        settings.resolved.ec_transfer_config.ec_connector_extra_config["address"] = address
        encoder = cls(running.start_llm(settings, monitor), settings, monitor, socket)
        encoder._renderer.online.warmup()
        encoder._background.spawn(encoder._receive())
        await encoder._watch()
        return encoder

    async def _receive(self) -> None:
        while True:
            name, data = await self._socket.recv_multipart(copy=False)
            if (awaited := self._awaited.get(name.bytes.decode())) and not awaited.done():
                awaited.set_result(data.buffer)

    async def encode(self, item: LoadedMedia, options: Mapping[str, Any], on_processed: Callable[[], None]) -> Encoded:
        part = {"type": f"{item.modality}_url", f"{item.modality}_url": {"url": "data:,"}}
        reading = await self._renderer.read(
            Request("chat", {**options, "messages": [{"role": "user", "content": [part]}]})
        )
        try:
            engine_input, identities = await self._renderer.process(reading, item, on_processed)
            identity = packing.pack(identities)
        except packing.Unpackable:
            raise invalid("this model's processor cannot hand its items to another worker") from None
        with progress.following(lambda: self.load().work):
            return Encoded(identity, await self._run(engine_input))

    async def _run(self, engine_input: Any) -> dict[str, memoryview]:
        """Encodes the items under new names, since vLLM would give nothing back for one in its encoder cache."""
        request_id, hashes, loop = uuid.uuid4().hex, engine_input["mm_hashes"], asyncio.get_running_loop()
        renamed = {kind: [f"{request_id} {name}" for name in names] for kind, names in hashes.items()}
        awaited = {name: loop.create_future() for names in renamed.values() for name in names}
        self._awaited |= awaited
        try:
            with failures.typed():
                outputs = self._llm.generate(
                    engine_input | {"mm_hashes": renamed}, SamplingParams(max_tokens=1), request_id
                )
                async with contextlib.aclosing(outputs):
                    if "error" in [output.outputs[0].finish_reason async for output in outputs]:
                        raise ServeError(Kind.INTERNAL, "the engine failed the item; its log has the cause")
            return {name.partition(" ")[2]: await embeddings for name, embeddings in awaited.items()}
        finally:
            for name in awaited:
                del self._awaited[name]

    async def reset_cache(self) -> bool:
        return True

    def load(self) -> EngineLoad:
        return self._monitor.load(0)

    async def close(self) -> None:
        await super().close()
        self._socket.close()
