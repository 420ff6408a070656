"""Sends a batch's requests to a router's HTTP front, which alone takes every field of an OpenAI body."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec

from pdserve.client.retries import Deadline, Retries
from pdserve.contract.errors import SHOULD_RETRY_HEADER, Unreachable
from pdserve.runtime.text import line
from pdserve.tools.batch.input_file import BatchRequest
from pdserve.tools.batch.output_file import Response, Result
from pdserve.transport.tls import Tls, client_context
from pdserve_engine.errors import Kind, ServeError, SetupError

_CONNECT_SECONDS = 10
_RETRIED = {429: Kind.OVERLOADED, 502: Kind.UNAVAILABLE, 503: Kind.UNAVAILABLE, 504: Kind.UNAVAILABLE}


@dataclass(frozen=True)
class Target:
    url: str
    """The router's URL, to which a request's route is added."""
    api_key: str | None
    tls: Tls | None
    max_retries: int
    timeout_seconds: float


class _Refused(ServeError):
    """An error reply that a retry may get past."""

    def __init__(self, response: Response, retry_after: str) -> None:
        seconds = int(retry_after) if retry_after.isdecimal() else 0
        super().__init__(_RETRIED[response.status_code], cause(response.body), retry_after_seconds=seconds)
        self.response = response


def cause(error: Any) -> str:
    """The message in an error's body."""
    with contextlib.suppress(LookupError, TypeError):
        error = error["error"]["message"]
    return line(str(error))[:300]


def _result(request: BatchRequest, response: Response) -> Result:
    # Readers of OpenAI's files look for a refusal in the body, and readers of vLLM's in `error`.
    error = None if response.status_code == 200 else response.body
    return Result(request.id, request.custom_id, response, error)


class Sender:
    def __init__(self, target: Target) -> None:
        self._target = target
        key = {"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=client_context(target.tls) if target.tls else True),
            headers={"Content-Type": "application/json", **key},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def check(self) -> None:
        """Fails at once for a wrong URL or key, which every request would otherwise retry or fail for."""
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                status = (await self._exchange("GET", "/v1/models", None)).status_code
            problem = "" if status == 200 else f"/v1/models answered {status}"
        except (ServeError, TimeoutError) as error:
            problem = str(error) or "it does not answer"
        if problem:
            hint = "start one with `pdserve up`, or check --url and the TLS flags"
            raise SetupError(f"cannot reach a router at {self._target.url} ({problem}): {hint}")

    async def send(self, request: BatchRequest, note: Callable[[str], None]) -> Result:
        """Raises `Unreachable` if the router stays away, since that says nothing about the request."""
        retries = Retries(self._target.max_retries, Deadline(None), waits_for_room=True)
        try:
            while True:
                try:
                    async with asyncio.timeout(self._target.timeout_seconds):
                        return _result(request, await self._exchange("POST", request.route, request.body))
                except ServeError as error:
                    pause = retries.pause_after(error)
                    note(f"trying again: {error.message}")
                await asyncio.sleep(pause)
        except _Refused as refusal:
            return _result(request, refusal.response)
        except TimeoutError:
            problem = f"no answer came within {self._target.timeout_seconds:g} s (--timeout)"
            return Result(request.id, request.custom_id, None, {"error": {"message": problem, "type": "TimeoutError"}})

    async def _exchange(self, method: str, route: str, body: bytes | None) -> Response:
        url, tls = self._target.url + route, self._target.tls
        try:
            async with self._session.request(
                method, url, data=body, allow_redirects=False, server_hostname=tls.server_name if tls else None
            ) as reply:
                data = await reply.read()
        except aiohttp.ClientResponseError:
            raise Unreachable(Kind.UNAVAILABLE, "the reply is not HTTP/1.1; it may be the gRPC port") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable(Kind.UNAVAILABLE, line(str(error))[:300] or "the connection broke") from None
        if reply.status == 401:
            raise SetupError(f"{self._target.url} wants a valid API key: give one with --api-key-file")
        try:
            content = msgspec.json.decode(data, type=dict)
        except (ValueError, RecursionError):
            # The router writes only JSON, so this is a proxy's page. One about the request itself is that line's error.
            problem = f"the reply has the status {reply.status}, and is not JSON"
            if reply.status not in (400, 408, 413, 429):
                raise Unreachable(Kind.UNAVAILABLE, problem) from None
            content = {"error": {"message": problem, "code": reply.status}}
        response = Response(reply.status, reply.headers.get("x-request-id", ""), content)
        if reply.status in _RETRIED and reply.headers.get(SHOULD_RETRY_HEADER) != "false":
            raise _Refused(response, reply.headers.get("Retry-After", ""))
        return response
