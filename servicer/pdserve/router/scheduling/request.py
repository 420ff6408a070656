"""What the queue is told of a request."""

from dataclasses import dataclass, field

from pdserve.router.scheduling.filters import Criteria
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.runtime import clock
from pdserve_proto.v1 import inference_pb2 as pb


@dataclass
class Caller:
    """What the prompts of one request share."""

    name: str = ""
    """Stands for its tenant, also on the workers, and is the same on every router."""
    private_caches: bool = False
    model: str = ""
    """The model that a batch keeps to, if it names none."""
    own_priority: int = 0
    """The priority that it asked for. Against other tenants, and on the workers, it may have a worse one."""
    arrived_at: float = field(default_factory=clock.now)
    """`--queue-timeout` runs from here, whatever the request waits for."""
    admitted: bool = False
    """One of its prompts has left the queue, so the queue turns none of them away any more."""
    begun: bool = False
    """A worker has taken one of its prompts on, so a full worker is waited for without a time limit."""


@dataclass(frozen=True)
class SchedulingRequest:
    """What one attempt asks of the workers."""

    criteria: Criteria
    request: pb.GenerateRequest
    caller: Caller
    choices: int
    summary: PromptSummary
    resume: bool = False
    lost_a_worker: bool = False
    """The next decode worker then has to grant its reservation, which shows that it is alive."""
    holders: frozenset[str] = frozenset()
    """The worker that has most of the media that it names by id."""
    local_reason: str = ""
    """Why it has to stay on decode, if it does."""
    length: int = 0
    """The tokens of the prompt and of the answer so far, once a worker has counted them."""
    answered: int = 0
