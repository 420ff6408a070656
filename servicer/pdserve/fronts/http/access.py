"""Gives each HTTP request its id, and its line in the access log."""

import asyncio
from collections.abc import Set

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pdserve.router.config import RouterConfig
from pdserve.router.reporting import access_log
from pdserve.router.router import request_id
from pdserve.telemetry import logs

# nginx's status for a caller that has hung up.
_HUNG_UP = 499


def middleware(config: RouterConfig, probes: Set[str]) -> Middleware:
    @web.middleware
    async def log(request: web.Request, handler: Handler) -> web.StreamResponse:
        # The route is logged without its query, which may hold a secret.
        if (route := request.rel_url.raw_path) in probes:
            return await handler(request)
        logs.REQUEST_ID.set(request_id(request.headers))
        with access_log.logged(config, request.method, route, request.remote or "") as record:
            record.status = 500
            try:
                response = await handler(request)
            except web.HTTPException as error:
                record.status = error.status
                raise
            except asyncio.CancelledError:
                record.status = _HUNG_UP
                raise
            record.status = _HUNG_UP if record.outcome == "cancelled" else response.status
            return response

    return log
