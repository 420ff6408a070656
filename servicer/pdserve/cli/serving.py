"""Runs a server until a signal stops it."""

import argparse
import asyncio
import signal
from collections.abc import Awaitable, Callable

import uvloop

from pdserve import logs, tracing

OnSignal = Callable[[], asyncio.Event]


def _stop_on_signal() -> asyncio.Event:
    """The first signal starts a drain. A second ends the process at once."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def drain() -> None:
        stop.set()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    return stop


def serve(args: argparse.Namespace, main: Callable[[OnSignal], Awaitable[int]]) -> int:
    """`main` calls its argument once it has something to drain. Until then, a signal just ends the process."""
    logs.configure(args.log_format, args.log_level)
    tracing.configure(f"pdserve-{args.command}")

    async def run() -> int:
        return await main(_stop_on_signal)

    return uvloop.run(run())
