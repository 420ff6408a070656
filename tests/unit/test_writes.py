"""gRPC writes that no task waits for."""

import asyncio

import grpc
import pytest

from pdserve.transport.writes import Writes


class Stream:
    """A write lasts until the test ends it."""

    def __init__(self):
        self.begun, self.left = {}, []

    async def write(self, message):
        self.begun[message] = asyncio.get_running_loop().create_future()
        try:
            await self.begun[message]
        finally:
            self.left.append(message)


@pytest.fixture
async def started():
    stream = Stream()
    writes = Writes(stream.write)
    writes.start("first")
    return stream, writes


async def test_a_write_waits_for_the_one_that_is_under_way(started):
    stream, writes = started
    second = asyncio.create_task(writes.write("second"))
    await asyncio.sleep(0.01)
    assert not writes.is_free() and not second.done() and list(stream.begun) == ["first"]
    stream.begun["first"].set_result(None)
    await asyncio.sleep(0.01)
    stream.begun["second"].set_result(None)
    await second
    assert writes.is_free() and stream.left == ["first", "second"]


async def test_a_writes_failure_is_raised_by_the_next(started):
    stream, writes = started
    asyncio.get_running_loop().call_soon(stream.begun["first"].set_exception, grpc.aio.InternalError())
    with pytest.raises(grpc.aio.InternalError):
        await writes.write("second")
    assert list(stream.begun) == ["first"]


@pytest.mark.parametrize("failed", [False, True])
async def test_closing_gives_up_the_write_that_is_under_way(started, failed):
    stream, writes = started
    if failed:
        stream.begun["first"].set_exception(grpc.aio.InternalError())
    writes.close()
    assert stream.left == ["first"] and stream.begun["first"].done()
