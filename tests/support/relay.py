"""A link between two processes that a test can break."""

import asyncio

from pdserve.transport import net


class Relay:
    def __init__(self, port, target):
        self.silent = False
        self._port, self._target = port, target
        self._writers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def refuse_for(self, seconds):
        await self.__aexit__()
        await asyncio.sleep(seconds)
        await self.__aenter__()

    async def _connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*net.split(self._target))
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        while (data := await reader.read(65536)) and not self.silent:
            writer.write(data)
