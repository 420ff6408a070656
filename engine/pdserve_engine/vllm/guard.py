"""The scheduler that keeps the engine alive and its cache true. Runs in the engine's process.

`private.py` checks at start for the private parts that it uses.
"""

import multiprocessing
import os
import threading
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from pdserve_engine.errors import Kind

# The adapter adds these to a request's kv_transfer_params.
EXPIRES_AT = "pdserve_expires_at"
IDENTITY_ONLY = "pdserve_identity_only"
# The scheduler adds this to the ones that prefill returns.
HELD_SINCE = "pdserve_held_since"


def _exit_with_parent() -> None:
    """An engine that outlived a killed worker would keep its GPU and its KV port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class GuardedScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pending_loads: dict[str, Request] = {}
        self._failures: dict[str, Kind] = {}
        self._last_load: tuple[Any, ...] = ()
        self._idle_step = False
        self._uncapped = self.connector.get_num_new_matched_tokens
        self.connector.get_num_new_matched_tokens = self._tokens_to_load
        threading.Thread(target=_exit_with_parent, daemon=True).start()

    def _fail(self, request: Request, kind: Kind) -> None:
        """Ends this request alone, at the end of the step."""
        self._failures[request.request_id] = kind
        self.encoder_cache_mismatch_reqs.add(request.request_id)

    def _tokens_to_load(self, request: Request, computed: int) -> tuple[int | None, bool]:
        """The connector counts the whole prompt as remote, but prefill has no KV for the token it sampled."""
        count, is_async = self._uncapped(request, computed)
        if not count:
            return count, is_async
        count = max(0, min(count, request.kv_transfer_params["remote_num_tokens"] - computed))
        return count, is_async and count > 0

    def _try_schedule_encoder_inputs(
        self, request: Request, computed: int, wanted: int, budget: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Encoding media that the model runner does not have would kill the engine.

        It has none after an identity. It may have none after a preemption, since media whose KV was loaded or
        cached is never passed to it.
        """
        result = super()._try_schedule_encoder_inputs(request, computed, wanted, budget, *args, **kwargs)
        identity_only = (request.kv_transfer_params or {}).get(IDENTITY_ONLY)
        if result[0] and (request.num_preemptions or identity_only):
            self._fail(request, Kind.PREEMPTED if request.num_preemptions else Kind.MEDIA_NEEDED)
            return [], 0, budget, [], []
        return result

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if EXPIRES_AT in (request.kv_transfer_params or {}):
            self._pending_loads[request.request_id] = request

    def finish_requests(self, request_ids: Any, finished_status: RequestStatus) -> Any:
        """Aborting a finished prefill ends its lease. vLLM would leave the blocks held."""
        if finished_status == RequestStatus.FINISHED_ABORTED and isinstance(request_ids, list):
            for request_id in request_ids:
                request = self.requests.get(request_id)
                if request and request.is_finished() and (request.kv_transfer_params or {}).get("do_remote_decode"):
                    self.connector.connector_scheduler._reqs_need_send[request_id] = 0.0
        return super().finish_requests(request_ids, finished_status)

    def update_from_output(self, scheduler_output: Any, model_output: Any) -> Any:
        now = time.time()
        self._idle_step = not scheduler_output.total_num_scheduled_tokens
        if self._pending_loads:
            self._check_loads(now)
        for request_id in self.grammar_compile_error_reqs:
            self._failures[request_id] = Kind.INVALID_REQUEST
        outputs = super().update_from_output(scheduler_output, model_output)
        for batch in outputs.values():
            for output in batch.outputs:
                if output.kv_transfer_params:
                    # The lease runs from now, however late the worker's own process reads this.
                    output.kv_transfer_params[HELD_SINCE] = now
                elif not output.new_token_ids and output.request_id in self._failures:
                    output.stop_reason = self._failures[output.request_id].name
        self._failures.clear()
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        """While KV is held or moving, the engine runs an empty step each millisecond. Reports of nothing new
        would keep the worker's own process as busy."""
        stats = super().make_stats(*args, **kwargs)
        if stats is None:
            return None
        load = (stats.num_running_reqs, stats.num_waiting_reqs, stats.num_skipped_waiting_reqs, stats.kv_cache_usage)
        unchanged, self._last_load = load == self._last_load, load
        counted = stats.kv_connector_stats or stats.prefix_cache_stats.requests or stats.kv_cache_eviction_events
        return None if self._idle_step and unchanged and not counted else stats

    def _check_loads(self, now: float) -> None:
        """Fails, before its blocks are cached, each load that was not done while its hand-off was good.

        Renewals of the lease are not trusted: a freeze or a cut link loses them without a sign, and prefill then
        gives the blocks to other requests. This is also the timeout that a NIXL read lacks.
        """
        for request_id, request in list(self._pending_loads.items()):
            loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            queued = request.kv_transfer_params["do_remote_prefill"]
            if not (loading or queued) or request_id in self.finished_recving_kv_req_ids:
                del self._pending_loads[request_id]
            elif now > request.kv_transfer_params[EXPIRES_AT]:
                self._fail(request, Kind.KV_LOAD_FAILED if loading else Kind.PREEMPTED)
            elif loading:  # If vLLM itself ends the request in this step, the load is why.
                self._failures[request_id] = Kind.KV_LOAD_FAILED


class GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass
