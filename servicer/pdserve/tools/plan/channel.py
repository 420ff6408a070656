"""Stands in for a gRPC channel, and calls a worker's servicers in the same event loop."""

import asyncio
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self

from pdserve_engine.process.tasks import Background

Handler = Callable[[Any, Any], Coroutine[Any, Any, Any]]

_HOP_SECONDS = 0.0005


class _End:
    """One end of a streaming call. The router takes it for the call, and the servicer for its context."""

    def __init__(self, incoming: asyncio.Queue[Any], outgoing: asyncio.Queue[Any]) -> None:
        self.read = incoming.get
        self._outgoing = outgoing
        self._on_the_way: deque[Any] = deque()

    async def write(self, message: Any) -> None:
        # Timers that are due together fire in any order, so each delivers whichever message is the oldest.
        self._on_the_way.append(message)
        asyncio.get_running_loop().call_later(_HOP_SECONDS, self._deliver)

    def _deliver(self) -> None:
        self._outgoing.put_nowait(self._on_the_way.popleft())

    def invocation_metadata(self) -> None:
        pass

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self.read()


class _Call(_End):
    def __init__(self, tasks: Background, handler: Handler, request: Any = None) -> None:
        replies, requests = asyncio.Queue[Any](), asyncio.Queue[Any]()
        super().__init__(replies, requests)
        context = _End(requests, replies)
        task = tasks.spawn(handler(request or context, context))
        self.cancel, self.done = task.cancel, task.done


class LocalChannel:
    """Passes each call to the handler of its name. A call that has no handler does nothing."""

    def __init__(self, *handlers: Handler) -> None:
        self._handlers = {handler.__name__: handler for handler in handlers}
        self._tasks = Background()

    def _handler(self, method: str) -> Handler:
        return self._handlers.get(method.rpartition("/")[2], lambda *_: asyncio.sleep(0))

    def unary_unary(self, method: str, **_: Any) -> Callable[..., Awaitable[Any]]:
        return lambda request, **_: self._tasks.spawn(self._handler(method)(request, None))

    def unary_stream(self, method: str, **_: Any) -> Callable[..., _Call]:
        return functools.partial(_Call, self._tasks, self._handler(method))

    stream_stream = unary_stream

    async def close(self) -> None:
        await self._tasks.close()
