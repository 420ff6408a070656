"""A prefill worker's calls to encoders. Whatever goes wrong in one, the item is processed here instead."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import grpc
from cachetools import TTLCache

from pdserve.contract import errors
from pdserve.runtime import clock
from pdserve.telemetry import tracing
from pdserve.transport import rpc
from pdserve.transport.tls import Tls
from pdserve_engine import progress
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.types import Encoded
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs

logger = logging.getLogger(__name__)

# An encoder that is at work says so twice a second.
_SILENT_SECONDS = 3
_REST_SECONDS = 10
_MOST_CHANNELS = 256
_OUTCOMES = {Kind.OVERLOADED: "busy", Kind.DRAINING: "busy", Kind.INVALID_REQUEST: "refused"}


class Encoders:
    def __init__(self, tls: Tls | None, count: Callable[[str], None]) -> None:
        """`count` is told each item's outcome."""
        self.count = count
        self._tls = tls
        self._channels: dict[tuple[str, str], grpc.aio.Channel] = {}
        self._open: Counter[str] = Counter()
        self._failing: TTLCache[str, str] = TTLCache(_MOST_CHANNELS, _REST_SECONDS, clock.now)

    def failing(self) -> Mapping[str, str]:
        return dict(self._failing.items())

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def encode(self, offered: Sequence[wb.Encoder], request: wb.EncodeRequest) -> Encoded | None:
        """Gives the item to the encoder with the fewest open items. Returns None if it was not encoded."""
        if not (usable := [each for each in offered if each.address not in self._failing]):
            self.count("failed")
            return None
        encoder = min(usable, key=lambda each: (each.requests + self._open[each.address], random.random()))
        self._open[address := encoder.address] += 1
        try:
            with tracing.span("encoder") as span, progress.excused():
                span.set_attribute("server.address", address)
                encoded = await self._call(encoder, request)
        except ServeError as error:
            self.count(outcome := _OUTCOMES.get(error.kind, "failed"))
            if outcome == "failed" and address not in self._failing:
                self._failing[address] = error.message
                logger.warning("an encoder failed, and is left alone", extra={"address": address, "cause": str(error)})
            return None
        finally:
            self._open -= Counter([address])
        self.count("encoded")
        return encoded

    async def _stub(self, encoder: wb.Encoder) -> stubs.EncodeServiceStub:
        place = encoder.address, encoder.server_name
        self._channels[place] = channel = self._channels.pop(place, None) or rpc.channel(place[0], self._tls, place[1])
        if len(self._channels) > _MOST_CHANNELS:
            await self._channels.pop(next(iter(self._channels))).close()
        return stubs.EncodeServiceStub(channel)

    async def _call(self, encoder: wb.Encoder, request: wb.EncodeRequest) -> Encoded:
        call = (await self._stub(encoder)).Encode(request, metadata=tuple(tracing.headers().items()))

        async def read() -> wb.EncodeResponse:
            async with asyncio.timeout(_SILENT_SECONDS):
                response: wb.EncodeResponse = await call.read()
            if not isinstance(response, wb.EncodeResponse):
                raise ServeError(Kind.WORKER_LOST, "its reply was cut short")
            return response

        try:
            while not (head := await read()).identity:
                pass
            embeddings = {each.name: bytearray(each.size) for each in head.embeddings}
            for rest in (memoryview(each) for each in embeddings.values()):
                while rest:
                    data = (await read()).data
                    rest[: len(data)] = data
                    rest = rest[len(data) :]
            return Encoded(head.identity, embeddings)
        except TimeoutError:
            raise ServeError(Kind.WORKER_LOST, f"it was silent for {_SILENT_SECONDS} s") from None
        except grpc.RpcError as error:
            raise errors.from_rpc(error) from None
        finally:
            call.cancel()
