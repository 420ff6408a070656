"""A router and scripted workers in one event loop, over real gRPC and HTTP."""

import asyncio
import contextlib
import dataclasses
import inspect

import aiohttp
from prometheus_client import generate_latest

from pdserve.client import AsyncClient, Client, pb
from pdserve.contract.capacity import Capacity
from pdserve.contract.load import Load
from pdserve.fronts.server import RouterServer
from pdserve.router.config import RouterConfig
from pdserve.transport import net, rpc
from pdserve.worker.config import WorkerConfig
from pdserve.worker.server import EncoderServer, WorkerServer
from pdserve_engine.config import EngineConfig
from pdserve_engine.scripted.engine import ScriptedEngine
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs
from scripts.processes import sum_of_samples
from tests.support import http


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


def text(prompt="Hello", **sampling):
    return pb.GenerateRequest(text=prompt, sampling=sampling)


def _metric(registry, name, labels):
    return sum_of_samples(generate_latest(registry).decode(), name, labels)


class Node:
    def __init__(self, server):
        self.server = server
        self.stop = asyncio.Event()
        self.task = asyncio.create_task(server.run(self.stop))

    async def drain(self):
        self.stop.set()
        return await self.task

    async def kill(self):
        await self.server.rpc.grpc.stop(None)
        self.task.cancel()
        await asyncio.wait([self.task])
        if not self.task.cancelled():
            self.task.result()


class WorkerNode(Node):
    def __init__(self, config, engine):
        super().__init__((EncoderServer if config.engine.role == "encode" else WorkerServer)(config, engine))
        self.config, self.engine, self.state = config, engine, self.server.worker
        self.address, self.id = net.join(config.host, config.port), self.state.info.worker_id

    def metric(self, name, **labels):
        return _metric(self.state.metrics.registry, name, labels)

    def at(self, point, action, *, skip=0, times=1):
        """At the engine's `point`, after `skip` visits, raises `action` or calls it. Returns an event set then."""
        reached, visits, earlier = asyncio.Event(), 0, self.engine.hook

        async def hook(here, job):
            nonlocal visits
            if earlier:
                await earlier(here, job)
            visits += here == point
            if here == point and skip < visits <= skip + times:
                reached.set()
                if isinstance(action, BaseException):
                    raise action
                if inspect.isawaitable(result := action()):
                    await result

        self.engine.hook = hook
        return reached

    def hang(self, point, **options):
        return self.at(point, asyncio.Event().wait, **options)

    def die(self, point, **options):
        return self.at(point, lambda: setattr(self.engine, "state", "dead"), **options)


class RouterNode(Node):
    def __init__(self, config):
        super().__init__(RouterServer(config))
        self.router = self.server.router
        self.url, self.address = f"http://127.0.0.1:{config.http_port}", f"127.0.0.1:{config.grpc_port}"

    def metric(self, name, **labels):
        return _metric(self.router.metrics.registry, name, labels)

    @property
    def queued(self):
        return self.router.metrics.registry.get_sample_value("pdserve_queued_requests")

    async def status(self):
        with Client(self.address) as client:
            return await asyncio.to_thread(client.status)

    def serving(self):
        return {w.id for group in self.router.pool.groups.values() for w in (*group.prefill, *group.decode)}


class Cluster:
    def __init__(self):
        self.prefills, self.decodes, self.encoders = [], [], []
        self._exits = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.session = await self._exits.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        )
        return self

    async def __aexit__(self, *_):
        await self._exits.aclose()

    async def worker(self, role, *flags, lease=30, model="m", port=None, **settings):
        engine = EngineConfig(role=role, model=model, kv_port=net.free_port(), flags=flags, lease_seconds=lease)
        config = WorkerConfig(engine=engine, port=port or net.free_port(), **settings)
        node = WorkerNode(config, await ScriptedEngine.start(engine))
        self._exits.push_async_callback(node.kill)
        {"prefill": self.prefills, "decode": self.decodes, "encode": self.encoders}[role].append(node)
        await asyncio.sleep(0)
        return node

    async def add_router(self, **settings):
        addresses = {"prefill": [w.address for w in self.prefills], "decode": [w.address for w in self.decodes]}
        addresses["encode"] = [w.address for w in self.encoders]
        ports = {"http_port": net.free_port(), "grpc_port": net.free_port()}
        self.router = node = RouterNode(RouterConfig(**{"warm_up": False, **addresses, **ports, **settings}))
        self._exits.push_async_callback(node.kill)
        self.client = await self._exits.enter_async_context(AsyncClient(node.address, max_retries=0))
        await asyncio.sleep(0.01)
        return node

    async def start(self, prefills=1, decodes=1, step_ms=0, worker=None, engine=(), **router):
        for role in ["prefill"] * prefills + ["decode"] * decodes:
            await self.worker(role, f"--step-ms={step_ms}", *engine, **(worker or {}))
        await self.add_router(**router)
        await self.joined(*self.prefills, *self.decodes)
        return self

    def changed(self, **settings):
        return dataclasses.replace(self.router.router.config, **settings)

    async def joined(self, *workers):
        await until(lambda: {worker.id for worker in workers} <= self.router.serving())
        decodes = list(self.router.router.pool.decodes())
        await until(lambda: all(worker.room.watchers for worker in decodes))

    @property
    def prefill(self):
        return self.prefills[0]

    @property
    def decode(self):
        return self.decodes[0]

    def busy_decode(self):
        return next(worker for worker in self.decodes if worker.state.requests)

    def post(self, body, **options):
        return self.session.post(self.router.url + http.route(body), json=body, **options)

    async def ask(self, body, **options):
        async with self.post(body, **options) as response:
            return http.read(response.status, await response.text(), body)

    async def refusal(self, body, **options):
        async with self.post(body, **options) as response:
            assert response.content_type == "application/json"
            error = (await response.json())["error"]
            assert error["code"] == response.status
            return error

    async def direct(self):
        """Stubs for a caller with its own router."""
        channels = [
            await self._exits.enter_async_context(rpc.channel(w.address, None)) for w in (self.prefill, self.decode)
        ]
        return stubs.PrefillServiceStub(channels[0]), stubs.DecodeServiceStub(channels[1])

    def prefill_request(self, request, **fields):
        return wb.PrefillRequest(request=request, decode_worker_id=self.decode.id, **fields)

    async def settled(self):
        """Waits until nothing runs or is held, and checks that each hand-off was settled exactly once."""
        alive = [worker for worker in (*self.prefills, *self.decodes) if not worker.task.done()]
        await until(lambda: not any(w.state.account.load != Load() or w.engine.load().blocks_used for w in alive), 10)
        await until(lambda: all(w.state.room.promised == Capacity() and not w.state.room._reservations for w in alive))
        pool = self.router.router.pool
        await until(lambda: all(worker.own == Load() for worker in pool.workers()))
        for worker in alive:
            outcomes = worker.engine.cache.outcomes
            assert not outcomes["again"] and not outcomes["expire"], outcomes
