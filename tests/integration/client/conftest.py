import asyncio
import inspect

import pytest

from pdserve.client import AsyncClient, AsyncConversation, Client, Conversation, retries


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.01)


class Caller:
    """Lets one test drive either client."""

    def __init__(self, blocking):
        self.blocking, self.clients = blocking, []

    def client(self, address, **settings):
        self.clients.append(client := (Client if self.blocking else AsyncClient)(address, **settings))
        return client

    def conversation(self, address, max_retries=None, **options):
        return (Conversation if self.blocking else AsyncConversation)(
            self.client(address, max_retries=max_retries), **options
        )

    async def call(self, method, *arguments, **options):
        if inspect.iscoroutinefunction(method):
            return await method(*arguments, **options)
        return await asyncio.to_thread(method, *arguments, **options)

    async def read(self, events, texts):
        if self.blocking:
            return await asyncio.to_thread(texts.extend, (event.delta.text for event in events))
        async for event in events:
            texts.append(event.delta.text)


@pytest.fixture(params=["blocking", "async"])
async def caller(request):
    yield (caller := Caller(request.param == "blocking"))
    for client in caller.clients:
        await caller.call(client.close)
