"""Runs a server until a signal stops it."""

import argparse
import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable

import uvloop

from pdserve.runtime import gc_policy
from pdserve.telemetry import logs, tracing
from pdserve.transport import net
from pdserve_engine.errors import SetupError

logger = logging.getLogger(__name__)


def drain_on_signal() -> asyncio.Event:
    """Returns an event that the first SIGTERM or SIGINT sets, to start a drain. A second signal ends the process."""
    gc_policy.freeze_startup_objects()
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def drain() -> None:
        stop.set()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    return stop


def serve(args: argparse.Namespace, main: Callable[[], Awaitable[int]]) -> int:
    """Runs `main` with logs and tracing set up. Until it calls `drain_on_signal`, a signal just ends the process."""
    net.raise_limit()
    logs.configure(args.log_format, args.log_level)

    async def run() -> int:
        tracing.configure(f"pdserve-{args.command}")
        return await main()

    try:
        return uvloop.run(run())
    except SetupError as error:
        if args.log_format != "json":
            raise
        logger.critical("cannot start", extra={"cause": str(error)})
        return 2
