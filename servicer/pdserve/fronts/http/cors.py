"""Lets pages of other origins call the router, as `vllm serve` does under the same flags.

No library fits. Starlette's middleware, which vLLM uses, is for ASGI. aiohttp-cors refuses with 403 where vLLM has 400,
never answers with the origin `*`, and cannot cover a route that takes every method or one that does not exist.
"""

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from pdserve.router.config import RouterConfig

_METHODS = ("DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT")
_ALWAYS_ALLOWED = ("accept", "accept-language", "content-language", "content-type")
_MAX_AGE_SECONDS = 600


class Cors:
    def __init__(self, config: RouterConfig) -> None:
        self._origins = config.allowed_origins
        self._methods = _METHODS if "*" in config.allowed_methods else config.allowed_methods
        self._headers = {*_ALWAYS_ALLOWED, *map(str.lower, config.allowed_headers)}
        self._credentials = config.allow_credentials

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin in self._origins

    @web.middleware
    async def preflight(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        origin, method = request.headers.get(hdrs.ORIGIN), request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_METHOD)
        if request.method != hdrs.METH_OPTIONS or origin is None or method is None:
            return await handler(request)
        asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
        names = {name.strip().lower() for name in asked.split(",")} - {""}
        allowed = {
            "--allowed-origins": self._allows(origin),
            "--allowed-methods": method in self._methods,
            "--allowed-headers": asked.isascii() and ("*" in self._headers or names <= self._headers),
        }
        if flags := [flag for flag, fits in allowed.items() if not fits]:
            return web.Response(status=400, text=f"this request is outside the router's {' and '.join(flags)}\n")
        response = web.Response(text="OK")
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = ", ".join(self._methods)
        response.headers[hdrs.ACCESS_CONTROL_MAX_AGE] = str(_MAX_AGE_SECONDS)
        if asked:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = asked
        return response

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Lets an allowed origin read a response. aiohttp calls it just before it sends the headers."""
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is None or not (origin.isascii() and self._allows(origin)):
            return
        # A browser takes no "*" for a request with credentials.
        if "*" in self._origins and not self._credentials:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*"
        else:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers.add(hdrs.VARY, "Origin")
        if self._credentials:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_CREDENTIALS] = "true"
