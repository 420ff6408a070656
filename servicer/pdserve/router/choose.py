"""Which workers get a request."""

import asyncio
import hashlib
import random
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from pdserve.router.config import RouterConfig
from pdserve.router.pool import GroupKey, Pool
from pdserve.router.worker import Worker
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_proto.v1 import inference_pb2 as pb

# A worker is passed over beyond both mean * factor and mean + slack. The slack keeps affinity in light traffic.
_LOAD_BOUND = (1.25, 4)
_RECENT_BOUND = (1.15, 8)
_KEY_LENGTH = 4096


@dataclass(frozen=True)
class Need:
    request: pb.GenerateRequest
    choices: int
    group: GroupKey | None = None
    """Set once the request is under way: it must stay in its group, and is not turned away for load."""
    movable: bool = False
    """It may start over in another group, if its own cannot serve it."""
    local: str = ""
    """Why decode should do both legs, if it should."""
    named_prefill: Collection[str] = ()
    avoid: Collection[str] = ()


@dataclass(frozen=True)
class Pair:
    prefill: Worker | None
    decode: Worker


def _key_parts(request: pb.GenerateRequest) -> Iterator[bytes]:
    if request.prompt_cache_key:
        yield request.prompt_cache_key.encode()
        return
    yield request.text[:_KEY_LENGTH].encode()
    yield repr(request.token_ids.ids[: _KEY_LENGTH // 4]).encode()
    for message in request.chat.messages:
        data = message.SerializeToString(deterministic=True)
        # Samples of a large message tell it from others at a fixed cost.
        yield data[:: max(1, len(data) // (16 * _KEY_LENGTH))]
        if message.role == "user":
            return


def affinity_key(request: pb.GenerateRequest) -> bytes:
    """The same for every turn of a conversation."""
    return hashlib.blake2b(b"\0".join(_key_parts(request)), digest_size=16).digest()


def _within(values: Sequence[float], bound: tuple[float, int]) -> list[bool]:
    mean = sum(values) / len(values)
    limit = max(mean * bound[0], mean + bound[1])
    return [value <= limit for value in values]


def by_affinity(workers: Sequence[Worker], request: pb.GenerateRequest) -> Worker:
    """Rendezvous hashing with a bound on load. It hashes addresses, so replicas agree without talking."""
    if len(workers) == 1:
        return workers[0]
    now, key = time.monotonic(), affinity_key(request)
    light = _within([worker.load for worker in workers], _LOAD_BOUND)
    fair = _within([worker.recent(now) for worker in workers], _RECENT_BOUND)
    scores = [hashlib.blake2b(worker.address.encode(), key=key, digest_size=8).digest() for worker in workers]
    return workers[max(range(len(workers)), key=lambda i: (light[i], fair[i], scores[i]))]


def least_loaded(workers: Sequence[Worker]) -> Worker:
    def cost(worker: Worker) -> tuple[float, float]:
        free_kv = 1 - worker.status.kv_blocks_used / max(1, worker.info.kv_blocks)
        return (worker.load + 1) / max(0.01, free_kv), random.random()

    return min(workers, key=cost)


def _prefer(workers: list[Worker], need: Need) -> list[Worker]:
    return [worker for worker in workers if worker.id not in need.avoid] or workers


def _with_room(workers: list[Worker], need: Need) -> list[Worker]:
    if need.group is not None:
        return workers
    if roomy := [worker for worker in workers if worker.load + need.choices <= worker.info.max_requests]:
        return roomy
    role, limit = workers[0].role, max(worker.info.max_requests for worker in workers)
    if need.choices > limit:
        raise invalid(f"n is {need.choices}; the {role} workers' limit is {limit} (--max-requests)", "n")
    raise ServeError(Kind.OVERLOADED, f"every {role} worker is at its limit of {limit} requests (--max-requests)")


class Chooser:
    def __init__(self, pool: Pool, config: RouterConfig) -> None:
        self._pool = pool
        self._config = config

    async def choose(self, need: Need) -> Pair:
        """Waits a short time for a missing role. Reserve the pair before the next `await`."""
        deadline = asyncio.get_running_loop().time() + self._config.worker_wait_seconds
        while not isinstance(found := self._try_groups(need), Pair):
            try:
                async with asyncio.timeout_at(deadline):
                    await self._pool.next_change().wait()
            except TimeoutError:
                waited = f"{self._config.worker_wait_seconds:g} s (--worker-wait)"
                raise ServeError(Kind.UNAVAILABLE, f"no {found} worker for this request came within {waited}") from None
        return found

    def _try_groups(self, need: Need) -> Pair | str:
        found = self._try(need, need.group)
        return self._try(need, None) if need.group and need.movable and isinstance(found, str) else found

    def _try(self, need: Need, only: GroupKey | None) -> Pair | str:
        """Returns the pair, or the role that is missing."""
        model, pool = need.request.model, self._pool
        if model and pool.models and model not in pool.models:
            raise ServeError(Kind.MODEL_NOT_FOUND, f"the model {model[:200]!r} does not exist", "model")
        decodes = [
            worker
            for key, group in pool.groups.items()
            for worker in group.decode
            if only in (None, key) and (not model or model in worker.info.model_names)
        ]
        if not decodes:
            return "decode"
        paired = [worker for worker in decodes if pool.groups[worker.group].prefill]
        if need.local or (not paired and self._config.decode_fallback):
            return Pair(None, least_loaded(_prefer(_with_room(decodes, need), need)))
        if not paired:
            return "prefill"
        # Room on decode comes first, so that no prefill is spent on work that decode cannot take.
        decodes = _prefer(_with_room(paired, need), need)
        prefills = [worker for key in {w.group for w in decodes} for worker in pool.groups[key].prefill]
        named = [worker for worker in prefills if worker.address in need.named_prefill and worker.id not in need.avoid]
        prefill = by_affinity(_prefer(_with_room(named or prefills, need), need), need.request)
        return Pair(prefill, least_loaded([worker for worker in decodes if worker.group == prefill.group]))
