"""The steady clock that routers and workers schedule by. `pdserve plan` runs them on a virtual one."""

import time
from collections.abc import Callable
from contextvars import ContextVar

SOURCE: ContextVar[Callable[[], float]] = ContextVar("clock", default=time.monotonic)


def now() -> float:
    return SOURCE.get()()
