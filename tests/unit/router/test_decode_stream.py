import asyncio

import pytest

from pdserve.router.fleet import decode_stream
from pdserve_proto.v1 import worker_pb2 as wb

BEGUN = wb.DecodeManyRequest(reserve=wb.ReserveRequest(reservation_id="begun", begun=True))
ASKED = wb.DecodeManyRequest(reserve=wb.ReserveRequest(reservation_id="asked"))


class Stream:
    def __init__(self):
        self.written = asyncio.Queue()
        self.read = asyncio.Event().wait
        self.writes = 0

    async def write(self, message):
        self.writes += 1
        more = list(message.more)
        message.ClearField("more")
        for each in (message, *more):
            await self.written.put(each)

    def DecodeMany(self):
        return self

    def cancel(self):
        pass

    async def next(self):
        return await asyncio.wait_for(self.written.get(), 10)


@pytest.fixture
async def linked():
    stream = Stream()
    link = decode_stream.DecodeStream(stream, lambda _: None)
    running = asyncio.create_task(link.run())
    yield link, stream
    running.cancel()


@pytest.fixture
def held_for_ever(monkeypatch):
    monkeypatch.setattr(decode_stream, "_HOLD_SECONDS", 3600)


async def test_a_held_reservation_is_sent_by_itself(linked):
    link, stream = linked
    link.send(BEGUN)
    assert await stream.next() == BEGUN


@pytest.mark.parametrize("second", [BEGUN, ASKED])
async def test_a_held_reservation_goes_ahead_of_the_next_message(linked, held_for_ever, second):
    link, stream = linked
    link.send(BEGUN)
    await asyncio.sleep(0.01)
    assert stream.written.empty()
    link.send(second)
    assert [await stream.next(), await stream.next()] == [BEGUN, second] and stream.writes == 1


async def test_nothing_is_held_while_a_call_runs(linked, held_for_ever):
    link, stream = linked
    link.start(wb.DecodeRequest(), lambda _: False)
    assert (await stream.next()).HasField("start")
    link.send(BEGUN)
    assert await stream.next() == BEGUN


async def test_a_large_call_goes_in_parts_and_holds_up_no_other(linked):
    link, stream = linked
    large = wb.DecodeRequest(request={"text": "x" * (5 << 19)})
    link.start(large, lambda _: False)
    link.start(wb.DecodeRequest(request_id="small"), lambda _: False)
    small, *parts, start = [await stream.next() for _ in range(5)]
    assert (small.start.request_id, start.call_id, start.WhichOneof("action")) == ("small", 1, "start")
    assert wb.DecodeRequest.FromString(b"".join(part.start_part for part in parts)) == large


async def test_the_rest_of_a_cancelled_call_is_not_sent(linked):
    link, stream = linked
    stream.written._maxsize = 1
    call = link.start(wb.DecodeRequest(request={"text": "x" * (9 << 20)}), lambda _: False)
    await stream.next()
    call.cancel()
    while not (await stream.next()).cancel:
        pass
    link.send(ASKED)
    assert await stream.next() == ASKED
    await asyncio.sleep(0.01)
    assert stream.written.empty()
