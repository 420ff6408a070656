"""The route for operators, which has keys of its own."""

import asyncio

from aiohttp import web

from pdserve.fronts.http.dialects.dialect import Json
from pdserve.fronts.http.exchange import json_response, refusal, route_refusal
from pdserve.router.fleet.connection import Connection
from pdserve.router.reporting import access_log
from pdserve.router.router import Router
from pdserve_engine.errors import ServeError, invalid

_RESET_SECONDS = 30
_OFF = ("false", "0", "no", "off")


async def reset_prefix_cache(router: Router, request: web.Request) -> web.Response:
    """Serves vLLM's `/reset_prefix_cache` for a whole fleet."""
    keys = router.admin_keys
    if not keys.required:
        problem = "this route is off: start the router with --admin-key-file"
        return route_refusal(403, "PermissionDeniedError", problem)
    try:
        access_log.current().key = keys.check(request.headers)
        for name, value in request.query.items():
            if name not in ("reset_running_requests", "reset_external") or value.lower() not in _OFF:
                raise invalid(f"{name!r} is not supported: a reset takes no options, and stops no request", name)
    except ServeError as error:
        return refusal(error)
    results = await asyncio.gather(*map(_reset, router.pool.by_role()))
    success = bool(results) and all(each["result"] == "emptied" for each in results)
    return json_response({"success": success, "workers": results})


async def _reset(connection: Connection) -> Json:
    result, detail = "unreachable", connection.problem
    if connection.worker:
        try:
            emptied = await connection.worker.reset_cache(_RESET_SECONDS)
            result, detail = ("emptied", "") if emptied else ("busy", "requests hold KV blocks; try again when idle")
        except ServeError as error:
            result, detail = "failed", error.message
    return {"address": connection.address, "role": connection.role, "result": result, "detail": detail}
