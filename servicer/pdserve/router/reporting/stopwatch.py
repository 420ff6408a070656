"""Divides a prompt's time among the stages of `Times`. It is in one of them at every moment, so they add up."""

from typing import Literal, get_args

from pdserve.runtime import clock
from pdserve_proto.v1 import inference_pb2 as pb

Stage = Literal["receive", "queue", "fetch", "process", "compute", "kv_load", "generate", "send"]
_STAGES: tuple[Stage, ...] = get_args(Stage)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(_STAGES, 0.0)
        """Each stage's time, up to the last change of stage."""
        self._stage: Stage = "queue"
        self._since = clock.now()

    def enter(self, stage: Stage) -> None:
        now = clock.now()
        self.seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now

    def rendered(self, reported: pb.Times) -> None:
        """Takes what a worker has spent on the request's media and text out of the stage that is running."""
        spent: dict[Stage, float] = {"fetch": reported.fetch_seconds, "process": reported.process_seconds}
        for stage, seconds in spent.items():
            seconds = min(seconds, clock.now() - self._since)
            self.seconds[stage] += seconds
            self._since += seconds

    def read(self) -> dict[str, float]:
        """The times until now, under the names of `Times`."""
        self.enter(self._stage)
        return {f"{stage}_seconds": seconds for stage, seconds in self.seconds.items()}
