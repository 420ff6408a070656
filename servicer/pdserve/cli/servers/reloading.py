"""Gives a running router the changes in its `--config` file."""

import argparse
import asyncio
import dataclasses
import logging
import signal
from collections.abc import Callable
from typing import Any

from pdserve.cli.launch_line import Source
from pdserve.router.config import RELOADED
from pdserve.router.router import Router
from pdserve.telemetry import logs
from pdserve.transport.file_watch import Watched

logger = logging.getLogger(__name__)


class Reloader:
    def __init__(
        self, router: Router, started: argparse.Namespace, check: Callable[[argparse.Namespace], None]
    ) -> None:
        """`check` raises `SetupError` for flags that do not go together."""
        self._router = router
        self._started = started
        self._source: Source = started.source
        self._check = check
        self._not_taken = ""
        self._watched = Watched("settings", self._source.files, lambda: started, lambda _: self._parse())
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._hang_up)

    def _parse(self) -> argparse.Namespace:
        self._check(args := self._source.parse_again())
        return args

    def _hang_up(self) -> None:
        logger.info("reading the files of keys and settings again, after SIGHUP")
        for each in (self._watched, self._router.keys, self._router.admin_keys):
            each.reload_now()

    async def run(self) -> None:
        if self._source.files:
            await self._watched.follow(self._after_poll)

    def _after_poll(self, is_new: bool) -> None:
        if is_new:
            self._apply(vars(self._watched.value))
        refused = self._watched.problem and f"the file was refused: {self._watched.problem}"
        self._router.config_problem = refused or self._not_taken

    def _apply(self, values: dict[str, Any]) -> None:
        router, taken = self._router, {*RELOADED, "log_level", "source"}
        router.reconfigure(dataclasses.replace(router.config, **{name: values[name] for name in RELOADED}))
        logs.set_level(values["log_level"])
        changed = [name for name, old in vars(self._started).items() if name not in taken and values[name] != old]
        hidden = sorted({each.flag for each in values["source"].overridden - self._source.overridden})
        reasons = {
            "these changes need a restart": ", ".join(map(self._source.flag_of, changed)),
            "the command line overrides these changes": ", ".join(hidden),
        }
        self._not_taken = "; ".join(f"{reason}: {flags}" for reason, flags in reasons.items() if flags)
        if self._not_taken:
            logger.warning("some changed settings are not in force", extra={"cause": self._not_taken})
