"""Requests that have ended do not pile up in memory, even large ones that were refused."""

import gc

import pytest

from pdserve.client import Kind, ServeError, chat
from pdserve.router.request.outbox import Outbox
from pdserve.runtime import gc_policy
from pdserve.worker.services.decode_call import DecodeCall
from pdserve_engine import limits
from pdserve_proto.v1 import worker_pb2 as wb
from scripts.samples import part, user
from tests.support import http
from tests.support.cluster import text, until

SIZE = limits.MIB // 2


@pytest.fixture(autouse=True)
def as_in_a_server(monkeypatch):
    """Only `make_room` collects."""
    monkeypatch.setattr(gc_policy, "_BYTES_PER_COLLECTION", 2 * SIZE)
    gc.collect()
    gc.freeze()
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def test_a_busy_server_is_not_paused():
    def collections():
        before = gc.get_stats()[-1]["collections"]
        gc_policy.count_received(2 * SIZE)
        return gc.get_stats()[-1]["collections"] - before

    streams = [[] for _ in range(100_000)]
    assert collections() == 0
    streams.clear()
    assert collections() == 1


@pytest.mark.parametrize("way", ["http", "grpc", "url"])
async def test_only_the_last_few_are_kept(cluster, way):
    await cluster.start(worker={"allowed_media_hosts": ["127.0.0.1"]})

    def refuse():
        raise ServeError(Kind.INVALID_REQUEST, "no")

    cluster.prefill.at("render", refuse, times=99)
    with http.file_server(lambda *_: b"x" * SIZE) as (url, _):
        for _ in range(12):
            if way == "grpc":
                with pytest.raises(ServeError, match="no"):
                    await cluster.client.complete(chat("Hi", images=[b"x" * SIZE]))
            else:
                body = {"messages": user("Hi", part("image", url if way == "url" else b"x" * SIZE))}
                assert (await cluster.refusal(body))["message"] == "no"
    # Each request has one on the router and one on the worker.
    assert sum(type(each) is wb.PrefillRequest for each in gc.get_objects()) <= 2 * 3


async def test_an_answered_request_is_freed_without_a_collection(pair):
    await pair.ask(http.streamed({"prompt": "x"}))
    await pair.ask({"prompt": "x"})
    assert [event async for event in pair.client.generate(text())]
    await until(lambda: not any(type(each) in (Outbox, DecodeCall) for each in gc.get_objects()), 5)
