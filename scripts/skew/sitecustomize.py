"""On PYTHONPATH, sets the clocks of a Python process and its children wrong by CLOCK_SKEW_SECONDS."""

import os
import time
from collections.abc import Callable

_SKEW = float(os.environ["CLOCK_SKEW_SECONDS"])
# A steady clock starts anywhere, but never below 0.
_STEADY_SKEW = 1000 + 10 * _SKEW


def _moved(clock: Callable[[], float], by: float) -> Callable[[], float]:
    return lambda: clock() + by


for _name, _by in (
    ("time", _SKEW),
    ("time_ns", int(_SKEW * 1e9)),
    ("monotonic", _STEADY_SKEW),
    ("perf_counter", _STEADY_SKEW),
):
    setattr(time, _name, _moved(getattr(time, _name), _by))
