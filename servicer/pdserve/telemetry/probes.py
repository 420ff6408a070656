"""The HTTP routes that every process has: /health, /ready and /metrics."""

import logging
import ssl
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, CollectorRegistry, generate_latest

logger = logging.getLogger(__name__)

# The buckets of a histogram of durations.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)

Check = Callable[[], str]
"""Returns what is wrong with the process, or an empty string."""


def probe(path: str, check: Check) -> web.RouteDef:
    async def answer(_: web.Request) -> web.Response:
        problem = check()
        return web.Response(status=503 if problem else 200, text=f"{problem or 'ok'}\n")

    return web.get(path, answer)


def routes(registry: CollectorRegistry, unhealthy: Check, unready: Check) -> list[web.RouteDef]:
    async def metrics(_: web.Request) -> web.Response:
        # The default registry has the process's own metrics, and vLLM's.
        body = generate_latest(registry) + generate_latest(REGISTRY)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    return [probe("/health", unhealthy), probe("/ready", unready), web.get("/metrics", metrics)]


def _without_callers_bytes(record: logging.LogRecord) -> bool:
    """aiohttp's complaint about a malformed request quotes the line at fault, which may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, web.RequestPayloadError | HttpProcessingError):
        logger.info("a request was not valid HTTP", extra={"cause": type(error).__name__})
        return False
    return True


async def listen(app: web.Application, host: str, port: int, tls: ssl.SSLContext | None = None) -> web.AppRunner:
    server_logger.addFilter(_without_callers_bytes)
    # Cancelling a handler is how a caller's disconnect reaches the engine.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, host, port, ssl_context=tls, backlog=4096).start()
    return runner


async def listen_alone(defined: list[web.RouteDef], host: str, port: int) -> web.AppRunner:
    """Serves only these routes, on a port of their own."""
    app = web.Application()
    app.add_routes(defined)
    return await listen(app, host, port)
