"""Shows on standard error how far a run of many requests has come."""

import datetime
import time
from typing import Self

from rich import progress
from rich.console import Console

_LINE_SECONDS = 5


class Progress:
    """A bar at a terminal. A pipe or a file gets a line every few seconds, and one at the end."""

    def __init__(self, total: int | None, shown: bool = True, done: int = 0, failed: int = 0) -> None:
        self._total, self._done, self._failed = total, done, failed
        self._done_before = done
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        columns = progress.BarColumn(), progress.TextColumn("{task.description}")
        at_terminal = shown and self._console.is_interactive
        self._bar = progress.Progress(*columns, console=self._console, transient=True, disable=not at_terminal)
        self._began = self._line_at = time.monotonic()
        self._noted_at = self._began - _LINE_SECONDS
        self._task = self._bar.add_task(self._state(), total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        self._console.print(self._state())

    def advance(self, failed: bool) -> None:
        self._done += 1
        self._failed += failed
        if not self._bar.disable:
            self._bar.update(self._task, completed=self._done, description=self._state())
        elif time.monotonic() - self._line_at >= _LINE_SECONDS and self._done != self._total:
            self._line_at = time.monotonic()
            self._console.print(self._state())

    def note(self, text: str) -> None:
        """Prints a remark, unless one has just been printed, since many requests meet the same trouble at once."""
        if time.monotonic() - self._noted_at >= _LINE_SECONDS:
            self._noted_at = time.monotonic()
            self._console.print(text)

    def _state(self) -> str:
        state = f"{self._done:,}{'' if self._total is None else f' of {self._total:,}'} done, {self._failed:,} failed"
        if self._done == self._done_before:
            return state
        rate = (self._done - self._done_before) / (time.monotonic() - self._began)
        left = round(((self._total or self._done) - self._done) / rate)
        return f"{state}, {rate:,.1f} a second" + f", {datetime.timedelta(seconds=left)} left" * bool(left)
