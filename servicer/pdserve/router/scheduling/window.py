"""The prompts that a router has for one worker to compute. They are just enough to keep it busy, so that the rest of
its backlog waits in the router's queue, where tenants take turns."""

from pdserve.contract.load import Work
from pdserve.contract.speeds import Speeds
from pdserve_proto.v1 import worker_pb2 as wb

# Each rank gets at least this many seconds, this many prompts, and this many of its engine's steps.
_SECONDS, _PROMPTS, _STEPS = 0.25, 2, 2
# New media is processed beside the engine, on many cores, so its prompts are counted apart.
_MEDIA_PROMPTS = 24


class Window:
    def __init__(self, info: wb.WorkerInfo) -> None:
        self.by_tenant: dict[str, Work] = {}
        self.isolated = False
        """The worker is computing a prompt that may kill it, and gets no other until then."""
        self._ranks = info.ranks
        self._step_tokens = info.step_tokens
        self._text = Work()
        self._media_prompts = 0

    def change(self, tenant: str, work: Work) -> None:
        """Adds a prompt's work, or takes it away if it is negative."""
        if (own := self.by_tenant.pop(tenant, Work()) + work).prompts:
            self.by_tenant[tenant] = own
        if work.media:
            self._media_prompts += work.prompts
        else:
            self._text += work

    def takes(self, tenant: str, has_media: bool, speeds: Speeds, fetching: int) -> bool:
        """A tenant with no prompt here gets in until the window is twice as full. Downloads keep no worker busy."""
        text, depth = self._text, self._ranks * (1 if tenant in self.by_tenant else 2)
        if self.isolated or (has_media and self._media_prompts - fetching >= _MEDIA_PROMPTS * depth):
            return False
        return (
            text.prompts < _PROMPTS * depth
            or text.tokens < _STEPS * self._step_tokens * depth
            or speeds.computing(text) < _SECONDS * depth
        )
