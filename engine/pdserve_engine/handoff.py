"""Hand-offs: who may load a prompt's KV, once, and until when."""

import math
from collections.abc import Callable

from cachetools import TLRUCache
from msgspec import Struct

from pdserve_engine.envelope import Unreadable, digest, unpack
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.protocol import Generator
from pdserve_engine.types import Job, ModelFacts, Transfer

# How long after it must have expired a hand-off is still known to have been used.
_REMEMBER_SECONDS = 120


class Handoff(Struct, frozen=True):
    """A ticket for one choice's KV."""

    id: str
    decode_worker_id: str
    pairing: str
    tokens: int
    kv_digest: str
    transfer: Transfer


def pairing_digest(facts: ModelFacts) -> str:
    return digest(repr(sorted(facts.pairing.items())).encode())


def refused(reason: str) -> ServeError:
    return ServeError(Kind.HANDOFF_REFUSED, f"the hand-off is refused: {reason}", "handoff")


class Ledger:
    """A decode worker's memory of the hand-offs that it has seen.

    The engine must see none twice: it would silently read blocks that now belong to another request.
    """

    def __init__(self, worker_id: str, engine: Generator) -> None:
        self._worker_id = worker_id
        self._engine = engine
        self._pairing = pairing_digest(engine.facts)
        self._seen: TLRUCache[str, float] = TLRUCache(math.inf, lambda _, seconds, now: now + seconds)

    def read(self, data: bytes) -> Handoff:
        try:
            handoff = unpack(data, Handoff)
        except Unreadable as error:
            raise refused(str(error)) from error
        if handoff.decode_worker_id != self._worker_id:
            raise refused("it names another decode worker")
        if handoff.pairing != self._pairing:
            raise refused("its prefill worker has another model or other settings")
        try:
            self._engine.check(handoff.transfer, handoff.tokens)
        except ValueError as error:
            raise refused(str(error)) from error
        return handoff

    def claim(self, handoff: Handoff) -> bool:
        """Returns whether this is the hand-off's first use. If so, the caller must consume or release it."""
        if handoff.id in self._seen:
            return False
        self._seen[handoff.id] = handoff.transfer.seconds + _REMEMBER_SECONDS
        return True


class Claims:
    """The hand-offs of one decode call. Leaving the block releases each that the engine did not take."""

    def __init__(self, ledger: Ledger, engine: Generator, on_release: Callable[[], None]) -> None:
        self._ledger = ledger
        self._on_release = on_release
        self._engine = engine
        self._owned: dict[str, Handoff] = {}

    def __enter__(self) -> "Claims":
        return self

    def __exit__(self, *_: object) -> None:
        for handoff in self._owned.values():
            self._engine.release(handoff.transfer)
            self._on_release()

    def claim_all(self, packed: list[bytes]) -> list[Handoff | None]:
        """Claims every good hand-off before it raises for a bad one, so that none is left unsettled."""
        handoffs: list[Handoff | None] = []
        refusal = None
        for data in packed:
            try:
                handoffs.append(self._claim(data) if data else None)
            except ServeError as error:
                refusal = error
        if refusal:
            raise refusal
        return handoffs

    def _claim(self, data: bytes) -> Handoff:
        handoff = self._ledger.read(data)
        if not self._ledger.claim(handoff):
            raise refused("it has been used")
        self._owned[handoff.id] = handoff
        return handoff

    def taken(self, handoff: Handoff) -> None:
        del self._owned[handoff.id]


def check_fit(handoff: Handoff, job: Job) -> None:
    """Refuses a hand-off unless its KV covers this job's tokens, or all but the one that prefill sampled."""
    prompt, answered = job.prompt, handoff.tokens - len(job.prompt.token_ids)
    fits = answered >= 0 and len(job.continued) - answered in (0, 1)
    if not fits or prompt.plan.kv_digest(prompt.token_ids, job.continued[:answered]) != handoff.kv_digest:
        raise refused("it holds the KV of another prompt")
