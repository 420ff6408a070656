"""One HTTP request's way: receive its body, peek at it, and have it answered or rendered."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta
from msgspec.json import encode

from pdserve.contract import errors, json_text, validation
from pdserve.contract.affinity import KEY_LENGTH
from pdserve.fronts.http.dialects.body import Body
from pdserve.fronts.http.dialects.dialect import Dialect, Json, Writer, openai_error
from pdserve.fronts.http.events import EventStream
from pdserve.fronts.http.sending import CoalescedResponse, noticing_hang_up, send, unread_bytes
from pdserve.fronts.http.unknown_names import UnknownNames
from pdserve.router.reporting import access_log
from pdserve.router.request.body_budget import Share, is_counted
from pdserve.router.router import REQUEST_ID_HEADER, Router, request_id
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.runtime import gc_policy
from pdserve.telemetry import logs, tracing
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb

_INT64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_TRACED = {"max_tokens": _INT64, "temperature": float, "top_p": float, "seed": _INT64}


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


def route_refusal(status: int, kind: str, message: str, param: str | None = None) -> web.Response:
    """The error response for a route that is off or does not exist. No `Kind` stands for that."""
    return json_response({"error": {"message": message, "type": kind, "param": param, "code": status}}, status)


def refusal(error: ServeError) -> web.Response:
    """Logs a failure on a route that has no dialect, and answers in OpenAI's format."""
    return _error_response(errors.report(error), openai_error(error), {})


def _error_response(error: ServeError, body: Json, headers: dict[str, str]) -> web.Response:
    status = errors.RULES[error.kind].http_status
    wait = str(errors.retry_after(error))
    later = {"Retry-After": wait} if error.retryable else {errors.SHOULD_RETRY_HEADER: "false"}
    extra = {429: later, 503: later, 401: {"WWW-Authenticate": "Bearer"}}
    return json_response(body, status, headers | extra.get(status, {}))


@dataclass(frozen=True)
class FrontState:
    router: Router
    ignored: UnknownNames
    parsing: asyncio.Lock
    """Lets one thread parse at a time, since each further one would take the GIL from the event loop more often."""


class Exchange:
    def __init__(self, front: FrontState, request: web.Request, dialect: Dialect) -> None:
        self._front = front
        self._router = front.router
        self._request = request
        self._dialect = dialect
        self._id = logs.REQUEST_ID.get()
        self._response = CoalescedResponse(headers={REQUEST_ID_HEADER: self._id})
        self._writer: Writer | None = None
        self._streamed = False

    async def run(self) -> web.StreamResponse:
        router, headers = self._router, self._request.headers
        try:
            with (
                router.serving(headers, self._dialect.operation, self._id) as span,
                router.budget.share(router.authorize(headers).digest) as share,
            ):
                prompts, summaries = await self._read(share, span)
                logs.REQUEST_ID.set(self._id)
                if self._dialect.writer:
                    await self._generate(self._dialect.writer, prompts, summaries, span, share)
                else:
                    await self._render(prompts[0], summaries[0])
        except errors.CALLER_GONE:
            pass
        except Exception as error:  # noqa: BLE001  `report` logs the traceback.
            failure = errors.report(error)
            if not self._response.prepared:
                echoed = {REQUEST_ID_HEADER: self._response.headers[REQUEST_ID_HEADER], **self._rate_limits()}
                if self._streamed and (events := self._dialect.refusal_events(failure, headers)):
                    return web.Response(body=events, headers=echoed, content_type="text/event-stream")
                return _error_response(failure, self._dialect.error(failure), echoed)
            await self._fail_stream(failure)
        return self._response

    async def _generate(
        self,
        writer_class: type[Writer],
        prompts: list[pb.GenerateRequest],
        summaries: list[PromptSummary],
        span: tracing.Span,
        share: Share,
    ) -> None:
        request, response, config = self._request, self._response, self._router.config
        generating = self._router.generate(
            prompts, request.headers, self._streamed, span, None, summaries, share, self._dialect.prepares
        )
        async with generating as reply:
            response.headers.update(self._rate_limits())
            reply.outbox.unread_bytes = lambda: unread_bytes(request)
            events = EventStream(request, response, reply, config.keep_alive_seconds) if self._streamed else None
            # Only a keep-alive is sent before the first token, so an earlier failure gets its own status.
            batch = await (events or reply).take()
            reply.note_first_token()
            begun = reply.answers[batch[0][0]]
            self._count_ignored(begun.prompt.ignored_fields)
            self._writer = writer = writer_class(self._dialect, reply, self._id, begun.request.model or begun.model)
            if events:
                await events.write(writer, batch)
            else:
                response.content_type = "application/json"
                await send(request, response, writer.whole(batch), last=True)

    async def _render(self, prompt: pb.GenerateRequest, summary: PromptSummary) -> None:
        rendered = await self._router.render(prompt, self._request.headers, summary)
        self._count_ignored(rendered.ignored_fields)
        self._response.headers.update(self._rate_limits())
        self._response.content_type = "application/json"
        data, patience = rendered.reply_json, self._router.config.caller_timeout_seconds
        self._response.content_length = len(data)
        try:
            for start in range(0, len(data), limits.MIB):
                async with asyncio.timeout(patience):
                    piece, last = data[start : start + limits.MIB], start + limits.MIB >= len(data)
                    with noticing_hang_up():
                        await self._response.prepare(self._request)
                        await (self._response.write_eof if last else self._response.write)(piece)
        except TimeoutError:
            raise ServeError(Kind.SLOW_CALLER, f"the caller read too little for {patience:g} s") from None

    def _rate_limits(self) -> dict[str, str]:
        key = access_log.current().key
        return self._router.quotas.headers(key) if key else {}

    def _count_ignored(self, names: Iterable[str]) -> None:
        for name in names:
            self._front.ignored.count(name)

    async def _receive(self, share: Share) -> bytearray:
        """Reads the body. A large one is left on the socket until the body budget has room for it."""
        request, config, data = self._request, self._router.config, bytearray()
        validation.check_size(request.content_length or 0)
        stated = None if "Content-Encoding" in request.headers else request.content_length
        patience, since = config.caller_timeout_seconds, time.monotonic()
        try:
            while not request.content.at_eof():
                with noticing_hang_up():
                    async with asyncio.timeout(patience):
                        data += await request.content.readany()
                validation.check_size(len(data))
                # A body of unknown length takes what it needs as it comes, for as long as that is free.
                if is_counted(len(data)) and len(data) > share.size and (stated or not share.take(len(data))):
                    with access_log.waiting_for_budget():
                        await share.grow(stated or limits.BODY_BYTES, config.queue_timeout_seconds)
                    since = time.monotonic()
                elif share.size and self._router.budget.lines and time.monotonic() - since > patience:
                    raise ServeError(Kind.SLOW_CALLER, f"the body took over {patience:g} s while others waited")
        except TimeoutError:
            raise ServeError(Kind.SLOW_CALLER, f"no more of the body came for {patience:g} s") from None
        except web.RequestPayloadError:
            raise invalid("the body does not match its Content-Encoding or Transfer-Encoding") from None
        share.shrink(len(data))
        return data

    async def _read(self, share: Share, span: tracing.Span) -> tuple[list[pb.GenerateRequest], list[PromptSummary]]:
        data = await self._receive(share)
        gc_policy.count_received(len(data))
        if json_text.is_quick(data):
            return self._peek(data, span)
        async with self._front.parsing:
            return await asyncio.to_thread(self._peek, data, span)

    def _peek(self, data: bytearray, span: tracing.Span) -> tuple[list[pb.GenerateRequest], list[PromptSummary]]:
        body = Body(data, self._request.charset)
        data.clear()
        self._dialect = dialect = self._dialect.for_body(body)
        self._streamed = body.get("stream", bool, False)
        if (given := body.get("request_id", str, "")) and REQUEST_ID_HEADER not in self._request.headers:
            self._id = given
            self._response.headers[REQUEST_ID_HEADER] = request_id({REQUEST_ID_HEADER: given})
        if span.is_recording():
            _trace_sampling(span, body)
        routing: dict[str, Any] = {
            "request_id": self._id,
            "model": body.get("model", str, ""),
            "priority": body.get("priority", _INT64, 0),
            "sampling": pb.SamplingOptions(n=dialect.choices(body)),
            "whole": not self._streamed,
        }
        key, strict = body.get("prompt_cache_key", str, ""), self._router.config.strict_fields
        peeks, prompts = dialect.peek(body), []
        for peek in peeks:
            prompts.append(prompt := pb.GenerateRequest(**routing, prompt_cache_key=key[:KEY_LENGTH] or peek.key.hex()))
            prompt.body.dialect, prompt.body.json, prompt.body.strict_fields = dialect.name, peek.data, strict
        return prompts, [peek.summary._replace(keyed=bool(key)) for peek in peeks]

    async def _fail_stream(self, error: ServeError) -> None:
        if error.kind is not Kind.SLOW_CALLER and self._response.content_type != "application/json":
            last = self._writer.error(error) if self._writer else self._dialect.stream_error(error)
            with contextlib.suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(self._router.config.caller_timeout_seconds):
                    await self._response.write_eof(last)
                return
        if self._request.transport:
            self._request.transport.abort()


def _trace_sampling(span: tracing.Span, body: Body) -> None:
    for name, kind in _TRACED.items():
        with contextlib.suppress(ServeError):  # The worker reports a field of the wrong type.
            if name in body.fields:
                span.set_attribute(f"gen_ai.request.{name}", body.get(name, kind, 0))
