"""The scheduler that keeps the engine alive and keeps wrong KV out of its cache. Runs in the engine's process."""

import math
import time
from typing import Any
from weakref import WeakSet

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from pdserve_engine.errors import Kind
from pdserve_engine.process.tasks import exit_with_parent
from pdserve_engine.vllm.compat import quoting
from pdserve_engine.vllm.compat.core import block_hashes, calls, chunks, clocks, connector, continuing, events

# The key in kv_transfer_params under which the adapter says for how many seconds a hand-off is good.
GOOD_FOR = "pdserve_good_for"
# The key in extra_args under which the adapter lists the offsets of the media items that come without tensors.
BARE = "pdserve_bare"
# The key in extra_args under which the adapter says how many of a request's tokens may be missing from the cache.
MOST_NEW = "pdserve_most_new"
# The key in extra_args under which a check says that its prompt must not be found in the engine's own cache.
UNCACHED = "pdserve_uncached"
# The key in kv_transfer_params under which prefill's scheduler records when the lease began.
HELD_SINCE = "pdserve_held_since"

# The scheduler pauses after a hand-off for as long as vLLM itself rests after an empty step.
_REST_SECONDS = 0.001


class _Load:
    """A hand-off that has yet to be loaded."""

    def __init__(self, request: Request, holder: clocks.Peer, now: float) -> None:
        self.request = request
        self._holder = holder
        self._arrived = now
        self._expires = math.inf
        self.may_start(now)  # Asks for the holder's clock at once, if that is needed.

    @property
    def queued(self) -> bool:
        return bool(self.request.kv_transfer_params["do_remote_prefill"])

    @property
    def moving(self) -> bool:
        return bool(self.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)

    def may_start(self, now: float) -> bool:
        """A load may start once its holder's clock has been read, and until its hand-off expires."""
        if math.isinf(self._expires):
            held_since, seconds = (self.request.kv_transfer_params[name] for name in (HELD_SINCE, GOOD_FOR))
            if reading := self._holder.reading(held_since, now):
                self._expires = reading.earliest(held_since + seconds)
        return now <= self._expires < math.inf

    def failure(self, now: float) -> Kind | None:
        if self.may_start(now):
            return None
        if math.isinf(self._expires):
            return Kind.KV_LOAD_FAILED if self._holder.failed_at >= self._arrived else None
        if self._expires < self._arrived:
            return Kind.HANDOFF_REFUSED
        return Kind.KV_LOAD_FAILED if self.moving else Kind.PREEMPTED


class GuardedScheduler(Scheduler):  # type: ignore[misc]
    """vLLM's scheduler with our guards. Our names have two underscores, so that none hides one that vLLM adds."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.__peers = clocks.Peers()
        self.__loads: dict[str, _Load] = {}
        alone = self.parallel_config.world_size == 1 and has_kv_transfer_group()
        self.__rank: Any = connector.among(get_kv_transfer_group(), connector.NixlConnector)[0] if alone else None
        """The connector of the engine's only rank, if that runs in this process."""
        # From 0.36 on, some recurrent models align their chunks.
        self.__chunks = chunks.Chunks(self.scheduler_config, getattr(self, "prefill_chunk_alignment", 1))
        # The requests whose grammar is not yet in place, and those of them that first load their KV.
        self.__compiling: WeakSet[Request] = WeakSet()
        self.__loading_first: WeakSet[Request] = WeakSet()
        self.__allocate = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self.__allocate_if_allowed
        self.__failures: dict[str, Kind | int] = {}
        """Why each request failed in this step. A number means missing media, and counts the tokens with KV."""
        self.__last_load: tuple[Any, ...] = ()
        self.__idle_step = self.__handed_off = False
        events.publish_public_names(self.kv_event_publisher)
        block_hashes.take_over()
        calls.install()
        quoting.withhold()
        exit_with_parent()

    def __fail(self, request: Request, cause: Kind | int) -> None:
        """Ends this request alone, at the end of the step."""
        self.__failures[request.request_id] = cause
        self.encoder_cache_mismatch_reqs.add(request.request_id)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        """Pauses after a hand-off, so that it leaves at once. Another thread sends a step's outputs, but only once this
        one lets go of the interpreter, which would otherwise be after the empty step that follows."""
        if self.__handed_off and not self.get_num_unfinished_requests():
            time.sleep(_REST_SECONDS)
        self.__handed_off = False
        if self.__rank:
            self.__take_loaded()
        self.__chunks.limit_next_step(self.get_num_unfinished_requests())
        return super().schedule(*args, **kwargs)

    def __take_loaded(self) -> None:
        """Lets a request run in the first step after its KV has arrived. vLLM sends that news with a step's output,
        which under async scheduling is read two steps later."""
        if not (loaded := self.__rank.take_loaded(poll=any(load.moving for load in self.__loads.values()))):
            return
        now = time.perf_counter()
        for load in filter(None, map(self.__loads.get, loaded)):
            if load.moving and (failure := load.failure(now)):
                self.__fail(load.request, failure)
        self._update_from_kv_xfer_finished(KVConnectorOutput(finished_recving=loaded))

    def _try_schedule_encoder_inputs(
        self, request: Request, computed: int, wanted: int, budget: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Fails a request whose media the model runner does not have, since encoding that would kill the engine.

        The runner has no media after an identity. It may have none after a preemption, since it is never passed media
        whose KV was loaded or cached. From 0.35 on, vLLM refuses an identity first, but gives no reason.
        """
        if self.ec_connector:
            self.ec_connector.consider(request)
        result = super()._try_schedule_encoder_inputs(request, computed, wanted, budget, *args, **kwargs)
        refused = request.request_id in self.encoder_cache_mismatch_reqs
        if not (result[0] or refused):
            return result
        bare = (request.sampling_params.extra_args or {}).get(BARE, ())
        starts = (request.mm_features[number].mm_position.offset for number in result[0])
        if request.num_preemptions:
            self.__fail(request, Kind.PREEMPTED)
        elif bare and (refused or any(start in bare for start in starts)):
            self.__fail(request, computed)
        else:
            return result
        return [], 0, budget, [], []

    def add_request(self, request: Request) -> None:
        continuing.restore_output(request)
        if self.ec_connector:
            self.ec_connector.take_from(request)
        if UNCACHED in (request.sampling_params.extra_args or {}):
            cached = self.kv_cache_manager.get_computed_blocks(request)[0].get_block_ids()
            self.kv_cache_manager.evict_blocks({block for group in cached for block in group})
        if GOOD_FOR in (params := request.kv_transfer_params or {}):
            now = time.perf_counter()
            self.__loads[request.request_id] = _Load(request, self.__peers.holder(params, now), now)
        else:
            self.__chunks.add(request)
        if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            self.__compiling.add(request)
            if GOOD_FOR in params:  # vLLM would compile first, while the hand-off expires.
                self.__loading_first.add(request)
                request.status = RequestStatus.WAITING
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """Whether a waiting request may go on in this step."""
        return self.__is_ready(request) and self.__chunks.take_place(request)

    def __is_ready(self, request: Request) -> bool:
        load = self.__loads.get(request.request_id)
        if request.request_id in self.__failures or (load and load.queued and not load.may_start(time.perf_counter())):
            return False
        if not super()._handle_blocked_waiting_request(request):
            return False
        if request not in self.__compiling or (request in self.__loading_first and load and load.queued):
            return True
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        if not super()._handle_blocked_waiting_request(request):
            return False
        self.__compiling.remove(request)
        if not continuing.restore_grammar(self.structured_output_manager, request):
            self.__fail(request, Kind.INVALID_REQUEST)
        return request.request_id not in self.__failures

    def __allocate_if_allowed(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        """Guards the allocation of blocks, where vLLM first shows what a waiting request has cached or has to load."""
        if (cached := kwargs.get("num_new_computed_tokens")) is not None:
            most_new = (request.sampling_params.extra_args or {}).get(MOST_NEW, math.inf)
            if request.num_tokens - cached > most_new:
                self.__fail(request, Kind.PREEMPTED)
                return None
        # A request with nothing to load must not run without its grammar.
        if self.__compiling and request in self.__compiling and not kwargs.get("delay_cache_blocks"):
            self.__loading_first.discard(request)
            return None
        return self.__allocate(request, *args, **kwargs)

    def finish_requests(self, request_ids: Any, finished_status: RequestStatus) -> Any:
        """Aborting a finished prefill ends its lease. vLLM would leave the blocks held."""
        if finished_status == RequestStatus.FINISHED_ABORTED and isinstance(request_ids, list):
            for request_id in request_ids:
                request = self.requests.get(request_id)
                if request and request.is_finished() and (request.kv_transfer_params or {}).get("do_remote_decode"):
                    connector.among(self.connector, connector.NixlConnector)[0].end_lease(request_id)
        return super().finish_requests(request_ids, finished_status)

    def update_from_output(self, scheduler_output: Any, model_output: Any) -> Any:
        now = time.perf_counter()
        self.__idle_step = not scheduler_output.total_num_scheduled_tokens
        if self.__loads:
            self.__check_loads(now)
        for request_id in self.grammar_compile_error_reqs:
            self.__failures[request_id] = Kind.INVALID_REQUEST
        outputs = super().update_from_output(scheduler_output, model_output)
        for batch in outputs.values():
            for output in batch.outputs:
                if output.kv_transfer_params:
                    # The lease runs from now, however late the worker's own process reads this.
                    output.kv_transfer_params[HELD_SINCE] = now
                    self.__handed_off = True
                    # vLLM adds this from 0.35 on, but decode takes its positions from the media identity.
                    output.kv_transfer_params.pop("mrope_position_delta", None)
                elif not output.new_token_ids and output.request_id in self.__failures:
                    cause = self.__failures[output.request_id]
                    output.stop_reason = cause.name if isinstance(cause, Kind) else cause
        self.__failures.clear()
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        """Drops the stats of an empty step that changed nothing. While KV is held or moving, the engine runs such a
        step each millisecond, and their reports would keep the worker's own process busy."""
        stats = super().make_stats(*args, **kwargs)
        if stats is None:
            return None
        load = (stats.num_running_reqs, stats.num_waiting_reqs, stats.num_skipped_waiting_reqs, stats.kv_cache_usage)
        unchanged, self.__last_load = load == self.__last_load, load
        counted = stats.kv_connector_stats or stats.prefix_cache_stats.requests or stats.kv_cache_eviction_events
        return None if self.__idle_step and unchanged and not counted else stats

    def __check_loads(self, now: float) -> None:
        """Fails, before its blocks are cached, each load that was not done while its hand-off was good.

        Renewals of the lease are not trusted: a freeze or a cut link loses them without a sign, and prefill then
        gives the blocks to other requests. This is also the timeout that a NIXL read lacks.
        """
        for request_id, load in list(self.__loads.items()):
            if not (load.queued or load.moving) or request_id in self.finished_recving_kv_req_ids:
                del self.__loads[request_id]
            elif failure := load.failure(now):
                self.__fail(load.request, failure)
            elif load.moving:  # If vLLM itself ends the request in this step, the load is why.
                self.__failures[request_id] = Kind.KV_LOAD_FAILED


class GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):  # type: ignore[misc]
    """The same guards on vLLM's async scheduler."""
