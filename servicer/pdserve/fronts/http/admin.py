"""The routes for operators, which have keys of their own. They are vLLM's, for a whole fleet."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

from pdserve.fronts.http.dialects.dialect import Json
from pdserve.fronts.http.exchange import json_response, refusal, route_refusal
from pdserve.router.fleet.connection import Connection
from pdserve.router.reporting import access_log
from pdserve.router.router import Router
from pdserve_engine.errors import ServeError, invalid
from pdserve_proto.v1 import worker_pb2 as wb

T = TypeVar("T")
_Handler = Callable[[Router, web.Request], Awaitable[web.Response]]
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]

_RESET_SECONDS = 30
_OFF = ("false", "0", "no", "off")


class _Load(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: _Name
    lora_path: _Name
    load_inplace: bool = False
    is_3d_lora_weight: bool = False
    base_model_name: str | None = None


class _Unload(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: _Name
    lora_int_id: None = None
    """Each worker numbers its adapters in its own way."""


def routes(router: Router) -> list[web.RouteDef]:
    def guarded(handler: _Handler) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            if not router.admin_keys.required:
                problem = "this route is off: start the router with --admin-key-file"
                return route_refusal(403, "PermissionDeniedError", problem)
            try:
                access_log.current().key = router.admin_keys.check(request.headers)
                return await handler(router, request)
            except ServeError as error:
                return refusal(error)

        return handle

    return [
        web.post("/reset_prefix_cache", guarded(_reset_prefix_cache)),
        web.post("/v1/load_lora_adapter", guarded(_load_adapter)),
        web.post("/v1/unload_lora_adapter", guarded(_unload_adapter)),
    ]


async def _body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(f"the body cannot be read: {error}") from None


async def _load_adapter(router: Router, request: web.Request) -> web.Response:
    asked = await _body(request, _Load)
    record = wb.AdapterRecord(name=asked.lora_name, path=asked.lora_path, model=asked.base_model_name)
    record.is_3d_lora_weight = asked.is_3d_lora_weight
    await router.adapters.load(record, asked.load_inplace)
    return web.Response(text=f"Success: LoRA adapter '{asked.lora_name}' added successfully.")


async def _unload_adapter(router: Router, request: web.Request) -> web.Response:
    asked = await _body(request, _Unload)
    await router.adapters.unload(asked.lora_name)
    return web.Response(text=f"Success: LoRA adapter '{asked.lora_name}' removed successfully.")


async def _reset_prefix_cache(router: Router, request: web.Request) -> web.Response:
    for name, value in request.query.items():
        if name != "reset_external" and (name != "reset_running_requests" or value.lower() not in _OFF):
            raise invalid(f"{name!r} is not supported: a reset empties every tier, and stops no request", name)
    results = await asyncio.gather(*map(_reset, router.pool.by_role()))
    success = bool(results) and all(each["result"] == "emptied" for each in results)
    return json_response({"success": success, "workers": results})


async def _reset(connection: Connection) -> Json:
    result, detail = "unreachable", connection.problem
    if connection.worker:
        try:
            emptied = await connection.worker.reset_cache(_RESET_SECONDS)
            result, detail = ("emptied", "") if emptied else ("busy", "a KV tier does not answer; try again")
        except ServeError as error:
            result, detail = "failed", error.message
    return {"address": connection.address, "role": connection.role, "result": result, "detail": detail}
