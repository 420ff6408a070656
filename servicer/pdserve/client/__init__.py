"""A typed client of the router, async and blocking.

    with Client() as client:
        print(client.complete(chat("What is this?", images=[Path("cat.jpg")])).text)

Requests and events are the messages of `pdserve_proto.v1.inference_pb2`. Failures are raised as `ServeError`.
"""

from pdserve.client.answer import Answer
from pdserve.client.clients import AsyncClient, Client
from pdserve.client.conversation import AsyncConversation, Conversation
from pdserve.client.requests import chat
from pdserve.transport.tls import Tls
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb

__all__ = [
    "Answer",
    "AsyncClient",
    "AsyncConversation",
    "Client",
    "Conversation",
    "Kind",
    "ServeError",
    "Tls",
    "chat",
    "pb",
]
