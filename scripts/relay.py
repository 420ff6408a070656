"""A link between two processes that the tests and the chaos run can break, in one direction or in both."""

import asyncio
import contextlib
from typing import Self

from pdserve.transport import net

DIRECTIONS = ("to server", "to client")


class Relay:
    """It listens at `address` within its block. Leaving the block breaks every connection."""

    def __init__(self, server_address: str) -> None:
        self.address = net.join("127.0.0.1", net.free_port())
        self._target = net.split(server_address)
        self._flowing = {direction: asyncio.Event() for direction in DIRECTIONS}
        self._writers: list[asyncio.StreamWriter] = []
        self.mend()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._connect, *net.split(self.address))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        while self._writers:
            self._writers.pop().transport.abort()

    async def refuse_for(self, seconds: float) -> None:
        await self.__aexit__()
        await asyncio.sleep(seconds)
        await self.__aenter__()

    def cut(self, *directions: str) -> None:
        """Holds back what is sent, until it is mended. With no direction, it cuts both."""
        for direction in directions or DIRECTIONS:
            self._flowing[direction].clear()

    def mend(self) -> None:
        for flowing in self._flowing.values():
            flowing.set()

    async def _connect(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        # asyncio logs a handler that ends by being cancelled.
        with contextlib.closing(to_client), contextlib.suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection(*self._target)
            self._writers = [each for each in self._writers if not each.is_closing()] + [to_client, to_server]
            await asyncio.gather(
                self._copy(from_client, to_server, "to server"), self._copy(from_server, to_client, "to client")
            )

    async def _copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, direction: str) -> None:
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while data := await source.read(1 << 20):
                await self._flowing[direction].wait()
                sink.write(data)
                await sink.drain()
