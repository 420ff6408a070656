"""The HTTP routes."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from msgspec.json import encode

from pdserve import errors, validation
from pdserve.openai import replies, requests, schema
from pdserve.router.router import REQUEST_ID_HEADER, Reply, Router, request_id
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb

Convert = Callable[[Any, str], list[pb.GenerateRequest]]

# Walking a larger body's JSON could hold up other streams.
_INLINE_BYTES = 4 * limits.MIB
# With more than this unsent, a stream goes through aiohttp, which waits for the caller.
_BACKLOG_BYTES = 16384


def _error_body(error: ServeError) -> replies.Json:
    rule, wire = errors.RULES[error.kind], errors.to_proto(error)
    fields = {"message": wire.message, "type": rule.openai_type, "param": wire.param or None}
    return {"error": {**fields, "code": rule.http_status}}


def _json(body: bytes, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def _refusal(error: ServeError, headers: dict[str, str]) -> web.Response:
    status = errors.RULES[error.kind].http_status
    extra = {429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}
    return _json(encode(_error_body(error)), status, headers | extra.get(status, {}))


class Front:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = int(time.time())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, "chat", schema.ChatBody, requests.from_chat, replies.ChatWriter)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(
            request, "text_completion", schema.CompletionBody, requests.from_completion, replies.CompletionWriter
        )

    async def _generate(
        self,
        request: web.Request,
        operation: str,
        kind: type[schema.Body],
        convert: Convert,
        writer_class: type[replies.Writer],
    ) -> web.StreamResponse:
        router, caller_id = self._router, request_id(request.headers)
        headers = {REQUEST_ID_HEADER: caller_id}
        response = web.StreamResponse(headers=headers)
        try:
            with router.admit(request.headers, operation, caller_id) as span:
                body, prompts = await self._read(request, kind, convert, caller_id)
                async with router.generate(prompts, request.headers, body.stream, span) as reply:
                    # Nothing is sent before the first token, so an earlier failure gets its own status.
                    batch = await reply.take()
                    writer = writer_class(body, reply, caller_id, body.model or reply.answers[0].model)
                    if body.stream:
                        await _stream(request, response, writer, reply, writer.chunks(batch))
                    else:
                        await _send(request, response, writer.whole(batch))
        except errors.CALLER_GONE:
            pass
        except Exception as error:  # noqa: BLE001  `report` logs the traceback.
            failure = errors.report(error)
            if not response.prepared:
                return _refusal(failure, headers)
            await self._fail_stream(request, response, failure)
        return response

    async def _read(
        self, request: web.Request, kind: type[schema.Body], convert: Convert, caller_id: str
    ) -> tuple[schema.Body, list[pb.GenerateRequest]]:
        validation.check_size(request.content_length or 0)
        patience = self._router.config.caller_timeout_seconds
        chunks, size = [], 0
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(patience):
                    chunks.append(await request.content.readany())
                validation.check_size(size := size + len(chunks[-1]))
        except TimeoutError:
            raise ServeError(Kind.SLOW_CALLER, f"no more of the body came for {patience:g} s") from None
        except web.RequestPayloadError:
            raise invalid("the body does not match its Content-Encoding or Transfer-Encoding") from None

        def parse() -> tuple[schema.Body, list[pb.GenerateRequest]]:
            body = requests.read_body(b"".join(chunks), request.charset, kind)
            prompts = convert(body, caller_id)
            if isinstance(body, schema.ChatBody):
                body.messages = []  # Inline media would otherwise be held twice until the answer ends.
            return body, prompts

        return parse() if size < _INLINE_BYTES else await asyncio.to_thread(parse)

    async def _fail_stream(self, request: web.Request, response: web.StreamResponse, error: ServeError) -> None:
        """No [DONE] follows the error, so that the stream cannot pass for a whole answer."""
        if error.kind is not Kind.SLOW_CALLER:
            with contextlib.suppress(TimeoutError, *errors.CALLER_GONE):
                async with asyncio.timeout(self._router.config.caller_timeout_seconds):
                    await response.write_eof(replies.event(_error_body(error)))
                return
        if request.transport:
            request.transport.abort()

    async def models(self, request: web.Request) -> web.Response:
        name, models = request.match_info.get("name"), self._router.pool.served_models()
        cards = {
            model: {"id": model, "object": "model", "created": self._started, "owned_by": "pdserve", "max_model_len": n}
            for model, n in models.items()
        }
        try:
            self._router.authorize(request.headers)
            if name is not None and name not in cards:
                raise ServeError(Kind.MODEL_NOT_FOUND, f"the model {name!r} does not exist", "model")
        except ServeError as error:
            return _refusal(errors.report(error), {})
        return _json(encode({"object": "list", "data": list(cards.values())} if name is None else cards[name]))


async def _send(request: web.Request, response: web.StreamResponse, body: bytes) -> None:
    response.content_type, response.content_length = "application/json", len(body)
    await response.prepare(request)
    await response.write_eof(body)


async def _stream(
    request: web.Request, response: web.StreamResponse, writer: replies.Writer, reply: Reply, first: bytes
) -> None:
    response.content_type, response.charset = "text/event-stream", "utf-8"
    response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    await response.prepare(request)
    await response.write(first)
    transport = request.transport

    def write_now(number: int, delta: pb.ChoiceDelta) -> bool:
        if not transport or transport.is_closing() or transport.get_write_buffer_size() > _BACKLOG_BYTES:
            return False
        data = writer.chunk(number, delta)
        transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    if response.headers.get("Transfer-Encoding") == "chunked":
        reply.outbox.shortcut = write_now
    while batch := await reply.take():
        await response.write(writer.chunks(batch))
    await response.write_eof(writer.end())


@web.middleware
async def _unknown_routes(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        fields = {"message": error.reason, "type": error.reason.replace(" ", "") + "Error", "param": None}
        allowed = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return _json(encode({"error": {**fields, "code": error.status}}), error.status, allowed)


def make_app(router: Router, probes: list[web.RouteDef]) -> web.Application:
    front, app = Front(router), web.Application(middlewares=[_unknown_routes])
    app.add_routes(
        [
            web.post("/v1/chat/completions", front.chat),
            web.post("/v1/completions", front.completions),
            web.get("/v1/models", front.models),
            web.get("/v1/models/{name:.+}", front.models),
            *probes,
        ]
    )
    return app
