"""One data-parallel rank's part of a worker's room. A choice runs on one rank, and cannot use another's blocks."""

import math
from collections.abc import Callable

from pdserve.contract.capacity import Capacity
from pdserve.runtime import clock
from pdserve.worker.capacity.forecast import Forecast
from pdserve_engine.footprint import Footprint
from pdserve_engine.types import EngineLoad


class Seat:
    """One choice's place in the engine. Leaving the block frees it."""

    def __init__(
        self,
        footprint: Footprint,
        tokens: int,
        loads: bool,
        on_start: Callable[["Seat"], None],
        on_end: Callable[["Seat", bool], None],
    ) -> None:
        self.size = Capacity.needed(footprint, 1, tokens, loads)
        self.rank = 0
        """Where the choice has to run, once it is seated."""
        self.blocks_per_token = footprint.growth(tokens)
        self.generated = 0
        self.most_tokens = 0
        self.started_at = 0.0
        self._footprint = footprint
        self._tokens = tokens
        self._on_start = on_start
        self._on_end = on_end

    def start(self, most_tokens: int) -> None:
        """Notes the choice's first output. From then on its KV is loaded, and counts among the engine's blocks."""
        self.most_tokens, self.started_at = most_tokens, clock.now()
        self._on_start(self)

    @property
    def blocks(self) -> int:
        return self._footprint.held(self._tokens + self.generated)

    def seconds_left(self, now: float) -> float:
        if self.generated < 2:
            return math.inf
        return (self.most_tokens - self.generated) * (now - self.started_at) / (self.generated - 1)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: object, *_: object) -> None:
        self._on_end(self, failure is None)


class Rank:
    """The choices that have a seat on a rank, and the room there that is promised to others."""

    def __init__(self, capacity: Capacity, spare_tokens: int, handoff_seconds: float) -> None:
        self.capacity = capacity
        self.promised = Capacity()
        self.forecast = Forecast(handoff_seconds)
        self.starting: set[Seat] = set()
        self.running: set[Seat] = set()
        self._spare_tokens = spare_tokens
        self._starting_blocks = 0
        self._blocks_per_token = 0.0
        self._freed: Capacity | None = None

    @property
    def seats(self) -> int:
        return len(self.starting) + len(self.running)

    def seat(self, seat: Seat) -> None:
        self.starting.add(seat)
        self._starting_blocks += seat.size.blocks

    def start(self, seat: Seat) -> None:
        self.remove(seat)
        self.running.add(seat)
        self._blocks_per_token += seat.blocks_per_token

    def remove(self, seat: Seat) -> None:
        if seat in self.starting:
            self.starting.remove(seat)
            self._starting_blocks -= seat.size.blocks
        else:
            self.running.remove(seat)
            self._blocks_per_token -= seat.blocks_per_token
            self.look_again()

    def unused(self, load: EngineLoad) -> Capacity:
        """The room that no seat uses. The engine counts the running choices' blocks, since they may share prefixes."""
        blocks = self.capacity.blocks - load.blocks_used
        if self.running and load.waiting > len(self.starting):  # The engine has preempted some, which get its blocks.
            blocks = 0
        growth = round(self._blocks_per_token * self._spare_tokens)
        return Capacity(self.capacity.sequences - self.seats, blocks - self._starting_blocks - growth)

    def freed(self, now: float) -> Capacity:
        """The forecast goes through every running choice, so its answer is kept until `look_again`."""
        if self._freed is None:
            self._freed = self.forecast.freed(self.running, now)
        return self._freed

    def look_again(self) -> None:
        self._freed = None
