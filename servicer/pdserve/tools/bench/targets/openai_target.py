"""Streams requests from an OpenAI endpoint."""

import time
from collections.abc import Sequence
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from pdserve.runtime.text import line
from pdserve.tools.bench.targets import sse
from pdserve.tools.bench.targets.target import Api, BenchRecord, Body, RequestFailed
from pdserve.transport.tls import Tls, client_context
from pdserve_engine.errors import SetupError

_PATHS = {"chat": "/chat/completions", "completions": "/completions"}
_END_OF_CHAT = b"]}"
_ERROR_BYTES = 1 << 16
_MODELS_SECONDS = 10
# Idle connections are dropped before uvicorn's 5 s, so that no request goes out on one that the server is closing.
_KEEPALIVE_SECONDS = 3


class _Delta(Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    token_ids: Any = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def _message(data: bytes) -> str:
    """The message of an error body, in any of the shapes that servers use."""
    try:
        found = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and key in found:
            found = found[key]
    return str(found)


class _Reader:
    """Fills in one request's record from the events of its response."""

    def __init__(self, record: BenchRecord) -> None:
        self._record = record
        self._usage: _Usage | None = None
        self._finished = False
        self._done = False

    def take(self, events: list[sse.Event], now: float) -> None:
        for kind, data in events:
            if kind == b"error":
                raise RequestFailed("error event", _message(data))
            if kind and kind != b"message":
                continue
            try:
                chunk = _decode_chunk(data)
            except (ValueError, RecursionError) as error:
                if data.strip() not in (b"[DONE]", b""):
                    raise RequestFailed("malformed event", str(error)) from None
                self._done |= bool(data.strip())
                continue
            if chunk.error or chunk.object == "error":
                raise RequestFailed("error event", _message(data))
            self._usage = chunk.usage or self._usage
            for choice in chunk.choices or ():
                d = choice.delta
                said = d and (d.content or d.reasoning or d.reasoning_content or d.tool_calls or d.refusal)
                if said or choice.text or choice.token_ids:
                    self._record.chunks.append(now)
                if self._record.answer is not None and d and isinstance(d.content, str):
                    self._record.answer.append(d.content)
                if choice.finish_reason:
                    if choice.finish_reason in ("error", "abort"):
                        raise RequestFailed("error event", f"finish_reason is {choice.finish_reason}")
                    self._finished = True

    def end(self, last: list[sse.Event], now: float) -> None:
        try:
            self.take(last, now)
        except RequestFailed as failure:
            if failure.cause != "malformed event":
                raise
            raise RequestFailed("stream cut short", "it ended inside an event") from None
        usage, record = self._usage, self._record
        if not self._done and not (self._finished and usage):
            raise RequestFailed("stream cut short", "it ended before [DONE]")
        if usage is None or usage.completion_tokens is None:
            raise RequestFailed("no usage", "the server does not honour stream_options.include_usage")
        record.prompt_tokens, record.output_tokens = usage.prompt_tokens or 0, usage.completion_tokens
        record.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


class OpenAiTarget:
    def __init__(self, url: str, api: Api = "chat", api_key: str | None = None, tls: Tls | None = None) -> None:
        """`url` is the endpoint's base URL, as in http://127.0.0.1:8000/v1."""
        self._base = url
        self._url = url + _PATHS[api]
        self._options: dict[str, Any] = {"allow_redirects": False, "server_hostname": tls and tls.server_name}
        # A compressed stream would be held back in the server's buffer.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEEPALIVE_SECONDS, ssl=client_context(tls) if tls else True
            ),
            headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def _listing(self) -> bytes:
        url, timeout = f"{self._base}/models", aiohttp.ClientTimeout(_MODELS_SECONDS)
        try:
            async with self._session.get(url, timeout=timeout, **self._options) as response:
                data = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            cause = line(str(error)) or "no answer"
            raise SetupError(f"cannot reach {url} ({cause}): start a server, or check --url") from None
        if response.status != 200:
            hint = "give a key with --api-key-file" if response.status in (401, 403) else "check --url, or give --model"
            raise SetupError(f"{url} answered {response.status} ({line(_message(data))[:200]}): {hint}")
        return data

    async def model(self) -> str:
        data = await self._listing()
        try:
            return str(msgspec.json.decode(data)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise SetupError(f"{self._base}/models lists no model: check --url, or give --model") from None

    async def context_tokens(self, model: str) -> int | None:
        """Reads vLLM's `max_model_len` from /models. Other servers may lack that field or route, which gives None."""
        try:
            listed = msgspec.json.decode(await self._listing())["data"]
            return int({each["id"]: each for each in listed}[model]["max_model_len"])
        except (SetupError, ValueError, LookupError, TypeError):
            return None

    def encode(self, body: Body) -> bytes:
        fields = {**body, "stream": True, "stream_options": {"include_usage": True}}
        if "messages" in fields:
            fields["messages"] = fields.pop("messages")  # They go last, so that `extended` can append.
        return msgspec.json.encode(fields)

    def encode_message(self, message: Body) -> bytes:
        return b"," + msgspec.json.encode(message)

    def extended(self, payload: bytes, messages: Sequence[bytes]) -> bytes:
        return b"".join([memoryview(payload)[: -len(_END_OF_CHAT)], *messages, _END_OF_CHAT])

    async def send(self, payload: bytes, record: BenchRecord) -> None:
        try:
            response = await self._session.post(self._url, data=payload, **self._options)
        except (aiohttp.ClientError, OSError) as error:
            raise RequestFailed("connection failed", str(error)) from None
        try:
            async with response:
                await _read(response, record)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise RequestFailed("stream cut short", str(error)) from None

    async def close(self) -> None:
        await self._session.close()


async def _read(response: aiohttp.ClientResponse, record: BenchRecord) -> None:
    if response.status != 200:
        raise RequestFailed(f"HTTP {response.status}", _message(await response.content.read(_ERROR_BYTES)))
    if response.content_type in ("application/json", "text/html"):
        raise RequestFailed("not a stream", f"the answer is {response.content_type}")
    parser, reader, read = sse.EventParser(), _Reader(record), response.content.readany
    while piece := await read():
        now = time.perf_counter()
        reader.take(parser.feed(piece), now)
    reader.end(parser.close(), time.perf_counter())
