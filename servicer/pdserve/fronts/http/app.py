"""The HTTP routes."""

import asyncio
import time
from importlib import metadata

from aiohttp import web
from aiohttp.typedefs import Handler

from pdserve.fronts.http import access, admin
from pdserve.fronts.http.cors import Cors
from pdserve.fronts.http.dialects.body import Body
from pdserve.fronts.http.dialects.chat import ChatWriter
from pdserve.fronts.http.dialects.completions import Completions, CompletionWriter
from pdserve.fronts.http.dialects.dialect import Dialect
from pdserve.fronts.http.dialects.messages import Messages, MessageWriter
from pdserve.fronts.http.dialects.prepare import Prepare, PreparedWriter
from pdserve.fronts.http.dialects.replies import ChoicesDialect
from pdserve.fronts.http.dialects.responses import Responses, ResponseWriter
from pdserve.fronts.http.exchange import Exchange, FrontState, json_response, refusal, route_refusal
from pdserve.fronts.http.unknown_names import UnknownNames
from pdserve.router.router import Router
from pdserve_engine.errors import Kind, ServeError


class _Invocations(ChoicesDialect):
    """SageMaker's one route, which takes a chat or a completion."""

    def for_body(self, body: Body) -> Dialect:
        return self if "messages" in body.fields else _COMPLETIONS


_COMPLETIONS = Completions("completions", "/v1/completions", "text_completion", writer=CompletionWriter)
DIALECTS = (
    ChoicesDialect("chat", "/v1/chat/completions", "chat", writer=ChatWriter),
    _COMPLETIONS,
    _Invocations("chat", "/invocations", "chat", writer=ChatWriter),
    Responses("responses", "/v1/responses", "chat", ("instructions", "input"), ResponseWriter),
    Messages("messages", "/v1/messages", "chat", ("system", "messages"), MessageWriter),
    Prepare("chat", "/v1/prepare", "prepare", writer=PreparedWriter),
    Messages("count_tokens", "/v1/messages/count_tokens", "count_tokens", ("system", "messages")),
    Dialect("tokenize", "/tokenize", "tokenize", ("prompt", "messages")),
    Dialect("detokenize", "/detokenize", "detokenize", ()),
    Dialect("chat_render", "/v1/chat/completions/render", "render"),
)


class HttpFront:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started = int(time.time())
        self._version = metadata.version("pdserve")
        ignored = UnknownNames(router.metrics.ignored_fields, "a request field is unknown, and ignored", "field")
        self._state = FrontState(router, ignored, asyncio.Lock())
        self._unknown = UnknownNames(router.metrics.unknown_routes, "a route that does not exist was called", "route")

    def route(self, dialect: Dialect) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            return await Exchange(self._state, request, dialect).run()

        return web.post(dialect.path, handle)

    async def ping(self, _: web.Request) -> web.Response:
        return web.Response(status=503 if self._router.unready() else 200)

    async def version(self, _: web.Request) -> web.Response:
        """The field `version` has vLLM's release, since that is what clients take it for."""
        engines = [dict(key)["vllm"] for key in self._router.pool.groups if "vllm" in dict(key)]
        return json_response({"version": min(engines, default=None), "pdserve": self._version})

    async def models(self, request: web.Request) -> web.Response:
        name, models = request.match_info.get("name"), self._router.pool.models
        common = {"object": "model", "created": self._started, "owned_by": "pdserve"}
        cards = {
            model: {"id": model, **common, "parent": models.parents.get(model), "max_model_len": length}
            for model, length in models.served.items()
        }
        try:
            self._router.authorize(request.headers)
            if name is not None and name not in cards:
                raise ServeError(Kind.MODEL_NOT_FOUND, f"the model {name!r} does not exist", "model")
        except ServeError as error:
            return refusal(error)
        return json_response({"object": "list", "data": list(cards.values())} if name is None else cards[name])

    async def stored_response(self, _: web.Request) -> web.Response:
        return route_refusal(404, "NotFoundError", "pdserve keeps no store of responses", "response_id")

    @web.middleware
    async def unknown_routes(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            asked = f"{request.method} {request.rel_url.raw_path}"
            route = asked.encode(errors="replace")[:200].decode(errors="ignore")
            self._unknown.count(route)
            kind = "NotFoundError" if isinstance(error, web.HTTPNotFound) else "MethodNotAllowedError"
            response = route_refusal(error.status, kind, f"the route {route} does not exist")
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
            return response


def make_app(router: Router, probes: list[web.RouteDef]) -> web.Application:
    front, cors = HttpFront(router), Cors(router.config)
    log = access.middleware(router.config, {"/ping", *(probe.path for probe in probes)})
    app = web.Application(middlewares=[log, cors.preflight, front.unknown_routes])
    if router.config.allowed_origins:
        app.on_response_prepare.append(cors.add_headers)
    app.add_routes(
        [
            *map(front.route, DIALECTS),
            web.route("*", "/v1/responses/{id:resp_.+}", front.stored_response),
            web.get("/v1/models", front.models),
            web.get("/v1/models/{name:.+}", front.models),
            web.get("/version", front.version),
            web.get("/ping", front.ping),
            web.post("/ping", front.ping),
            *admin.routes(router),
            *probes,
        ]
    )
    return app
