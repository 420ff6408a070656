"""Has a worker render a prompt. That takes no room in an engine, so it does not pass the queue."""

import asyncio
import contextlib
from collections.abc import Sequence

from pdserve.contract.affinity import affinity_key
from pdserve.contract.load import Load
from pdserve.router.fleet.pool import Pool
from pdserve.router.fleet.worker_client import WorkerClient
from pdserve.router.request.owned_media import OwnedMedia
from pdserve.router.request.retry import Outcome, Retry
from pdserve.router.scheduling import filters, score
from pdserve.router.scheduling.filters import Criteria, Route
from pdserve.router.scheduling.request import Caller
from pdserve.runtime import clock
from pdserve_engine.errors import ServeError
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb


async def render(
    request: pb.GenerateRequest, route: Route, caller: Caller, media: OwnedMedia, pool: Pool
) -> wb.RenderResponse:
    retry, key = Retry(pool.config, pool.health), affinity_key(request)
    while True:
        criteria = Criteria(model=request.model, route=route, avoid=frozenset(retry.avoid))
        able = await _workers(criteria, pool)
        worker = score.by_affinity(score.holding(able, media.holders), key, clock.now())
        worker.change_own(Load(), Load(choices=1))
        began = clock.now()
        try:
            if retry.lost_a_worker:
                await worker.confirm()
            call = wb.RenderRequest(request=request, caller=caller.name, private_caches=caller.private_caches)
            call.named_media.extend(media.for_worker(worker, retry.send_copies))
            response = await worker.render(call)
            media.rendered(worker, response.media)
            retry.succeeded(worker)
            return response
        except ServeError as error:
            outcome = Outcome(error, worker, seconds=clock.now() - began, names_media=bool(media.holders))
        finally:
            worker.change_own(Load(choices=1), Load())
        await retry.after(outcome)


async def _workers(criteria: Criteria, pool: Pool) -> Sequence[WorkerClient]:
    """Prefill workers if there are any, since they keep the media that they have processed."""
    since = clock.now()
    while isinstance(found := filters.candidates(pool, criteria, decode_fallback=True), str):
        seconds, refusal = filters.patience(pool, criteria, found, since)
        if (left := since + seconds - clock.now()) <= 0:
            raise refusal
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(pool.next_change().wait(), left)
    return found.prefills or found.decodes
