"""Has a worker render a prompt. That takes no room in an engine, so it does not pass the queue."""

import asyncio
import time
from collections.abc import Sequence

from pdserve.contract.affinity import affinity_key
from pdserve.router.config import RouterConfig
from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import Worker
from pdserve.router.request.owned_media import RequestMedia
from pdserve.router.request.retry import Attempts
from pdserve.router.scheduling import filters, score
from pdserve.router.scheduling.admission import Caller
from pdserve.router.scheduling.filters import Route, Want
from pdserve_engine.errors import Kind, ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb


async def render(
    request: pb.GenerateRequest, route: Route, caller: Caller, media: RequestMedia, pool: Pool, config: RouterConfig
) -> wb.RenderResponse:
    attempts, key = Attempts(config.max_attempts, config.queue_timeout_seconds), affinity_key(request)
    while True:
        dialect = request.body.dialect or "tokenize"
        want = Want(model=request.model, dialect=dialect, route=route, avoid=frozenset(attempts.avoid))
        worker = score.by_affinity(
            score.holding(await _workers(want, pool, config.worker_wait_seconds), media.holders), key, time.monotonic()
        )
        worker.hold(1, time.monotonic())
        try:
            if attempts.lost_a_worker:
                await worker.confirm()
            call = wb.RenderRequest(request=request, caller=caller.name, private_caches=caller.private_caches)
            call.named_media.extend(media.for_worker(worker))
            response = await worker.render(call)
            media.rendered(worker, response.media)
            return response
        except ServeError as error:
            failure = error
        finally:
            worker.let_go(1)
        if failure.kind is Kind.MEDIA_UNKNOWN:
            media.missed(failure)
        else:
            await attempts.after(failure, [worker], restartable=True)


async def _workers(want: Want, pool: Pool, seconds: float) -> Sequence[Worker]:
    """Prefill if there is any, since it keeps the media that it has processed."""
    try:
        async with asyncio.timeout(seconds):
            while isinstance(found := filters.candidates(pool, want, decode_fallback=True), str):
                await pool.next_change().wait()
    except TimeoutError:
        problem = f"no worker for this request came within {seconds:g} s (--worker-wait)"
        raise ServeError(Kind.UNAVAILABLE, problem) from None
    return found.prefills or found.decodes
