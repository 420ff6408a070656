"""The gRPC front, which serves `InferenceService` and `RouterService`."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from importlib import metadata
from typing import Any
from urllib.parse import unquote

from msgspec.json import decode, encode

from pdserve.contract import deltas, errors, validation
from pdserve.router.reporting import access_log
from pdserve.router.request import bodies
from pdserve.router.request.body_budget import Share
from pdserve.router.router import REQUEST_ID_HEADER, Reply, Router, request_id
from pdserve.router.scheduling.filters import Route
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve.telemetry import logs, tracing
from pdserve.transport import rpc
from pdserve.transport.writes import Writes
from pdserve_engine import limits
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.requests.bodies import new_media_id
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import router_pb2

_DEADLINE_LAG_SECONDS = 0.1
# A caller that reads only the whole answer gets deltas this often, so that no proxy takes its stream for idle.
_WHOLE_SECONDS = 1
_INFERENCE, _ROUTER = "/pdserve.v1.InferenceService", "/pdserve.v1.RouterService"
_STATUSES = {
    "ok": "OK",
    "cancelled": "CANCELLED",
    **{kind.label: rule.code.name for kind, rule in errors.RULES.items()},
}


class GrpcFront:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._version = metadata.version("pdserve")

    async def Generate(self, request: pb.GenerateRequest, context: rpc.Context) -> None:
        requests = [request]
        del request  # The router may move it out of memory.
        await self._generate(f"{_INFERENCE}/Generate", requests, context, lambda: None)

    async def Probe(self, request: router_pb2.ProbeRequest, context: rpc.Context) -> None:
        await self._generate(f"{_ROUTER}/Probe", [request.request], context, lambda: self._probe_route(request))

    async def Prepare(self, request: pb.PrepareRequest, context: rpc.Context) -> pb.PrepareResponse:
        asked = request.request
        async with self._serving(f"{_INFERENCE}/Prepare", [asked], "prepare", context) as (headers, span, share):
            await share.grow(request.ByteSize(), seconds=0)
            summaries = [_make_preparation(asked)]
            async with self._router.generate([asked], headers, False, span, None, summaries, prepares=True) as reply:
                await reply.take()
            usage = pb.Usage(prompt_tokens=reply.usage().prompt_tokens, cached_tokens=reply.usage().cached_tokens)
            return pb.PrepareResponse(media_ids=summaries[0].ids.in_order, usage=usage)

    async def Tokenize(self, request: pb.TokenizeRequest, context: rpc.Context) -> pb.TokenizeResponse:
        asked = request.request
        async with self._serving(f"{_INFERENCE}/Tokenize", [asked], "tokenize", context) as (headers, _, share):
            await share.grow(request.ByteSize(), seconds=0)  # gRPC keeps the request, so waiting would save no memory.
            rendered = await self._router.render(_without_body(asked), headers)
            return pb.TokenizeResponse(token_ids=rendered.token_ids, max_model_len=rendered.max_model_len)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: rpc.Context) -> pb.DetokenizeResponse:
        asked = pb.GenerateRequest(model=request.model)
        async with self._serving(f"{_INFERENCE}/Detokenize", [asked], "detokenize", context) as (headers, _, share):
            validation.check_size(request.ByteSize())
            await share.grow(request.ByteSize(), seconds=0)
            limits.at_most(len(request.token_ids), limits.PROMPT_JSON_VALUES, "the number of tokens", "token_ids")
            asked.body.dialect, asked.body.json = "detokenize", encode({"tokens": list(request.token_ids)})
            rendered = await self._router.render(asked, headers)
            return pb.DetokenizeResponse(text=decode(rendered.reply_json)["prompt"])

    async def refuse(self, method: str, context: rpc.Context, error: ServeError) -> None:
        """Ends a call whose request could not be parsed. A wrong key is reported first."""
        async with self._logged(method, context):
            self._authorize(context)
            raise error

    def _authorize(self, context: rpc.Context) -> None:
        """Checks the key of a call that needs no worker, and so does not go through `Router.serving`."""
        logs.REQUEST_ID.set(request_id(headers := rpc.metadata(context)))
        self._router.authorize(headers)

    async def _generate(
        self, method: str, requests: list[pb.GenerateRequest], context: rpc.Context, route: Callable[[], Route | None]
    ) -> None:
        router, operation = self._router, "chat" if requests[0].HasField("chat") else "text_completion"
        async with self._serving(method, requests, operation, context) as (headers, span, share):
            _without_body(requests[0])
            with access_log.waiting_for_budget():
                await bodies.wait_for_budget(requests, share, router.disk, router.config.queue_timeout_seconds)
            async with router.generate(requests, headers, True, span, route(), share=share) as reply:
                await _stream(reply, context)

    @contextlib.asynccontextmanager
    async def _logged(self, method: str, context: rpc.Context) -> AsyncIterator[None]:
        """Gives a call its line in the access log, and a failed one its status."""
        peer = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        async with rpc.boundary(context):
            with access_log.logged(self._router.config, "gRPC", method, peer) as record:
                try:
                    yield
                    record.outcome = record.outcome or "ok"
                except Exception as error:
                    kind = error.kind if isinstance(error, ServeError) else Kind.INTERNAL
                    record.outcome = record.outcome or kind.label
                    raise
                finally:
                    record.status = _STATUSES[record.outcome or "cancelled"]

    @contextlib.asynccontextmanager
    async def _serving(
        self, method: str, requests: Sequence[pb.GenerateRequest], operation: str, context: rpc.Context
    ) -> AsyncIterator[tuple[Mapping[str, Any], tracing.Span, Share]]:
        """Opens the one request of `requests` on the router. Gives the call's headers, span and part of the budget."""
        router, headers = self._router, rpc.metadata(context)
        requests[0].request_id = requests[0].request_id or request_id(headers)
        async with self._logged(method, context):
            with (
                router.serving(headers, operation, requests[0].request_id, _deadline_check(context)) as span,
                router.budget.share(router.authorize(headers).digest) as share,
            ):
                validation.check_size(requests[0].ByteSize())
                yield headers, span, share

    def _probe_route(self, probe: router_pb2.ProbeRequest) -> Route:
        pool, prefill_id, decode_id = self._router.pool, probe.prefill_worker_id, probe.decode_worker_id
        decode = next((worker for worker in pool.decodes() if worker.id == decode_id), None)
        if decode is None:
            raise invalid("no serving decode worker has this id", "decode_worker_id")
        if prefill_id and prefill_id not in [worker.id for worker in pool.partners(decode)]:
            raise invalid("no serving partner of that decode worker has this id", "prefill_worker_id")
        first = next(worker for worker in pool.workers() if worker.id == (prefill_id or decode_id))
        if probe.tier and probe.tier not in [tier.name for tier in first.status.tiers]:
            raise invalid("the worker that computes the prompt has no such tier", "tier")
        if probe.encoder_worker_id and not pool.encoders(first, probe.encoder_worker_id):
            raise invalid("no serving encoder that this prefill worker can use has this id", "encoder_worker_id")
        return Route(
            only_prefill=prefill_id,
            only_decode=decode_id,
            only_encoder=probe.encoder_worker_id,
            tier=probe.tier,
            resume_after_tokens=probe.resume_after_tokens,
        )

    async def ListWorkers(
        self, request: router_pb2.ListWorkersRequest, context: rpc.Context
    ) -> router_pb2.ListWorkersResponse:
        router, pool = self._router, self._router.pool
        async with self._logged(f"{_ROUTER}/ListWorkers", context):
            self._authorize(context)
            response = router_pb2.ListWorkersResponse(
                version=self._version,
                unready=router.unready(),
                models=sorted(pool.models.served),
                open_requests=router.open_requests,
                queued=router.queued(),
                default_model=pool.models.default(),
                config_problem=router.config_problem,
            )
            out = list(pool.health.all_out())
            for connection in pool.by_role():
                worker = connection.worker
                response.members.add(
                    address=connection.address,
                    role=f"ROLE_{connection.role.upper() or 'UNSPECIFIED'}",
                    info=connection.info,
                    status=worker.status if worker else None,
                    left_out=pool.left_out(connection),
                    partners=[each.id for each in pool.partners(worker)] if worker and worker.serving else None,
                    mismatches=pool.mismatches(worker) if worker else None,
                    failing_adapters=worker.failing_adapters if worker else None,
                    leaving=bool(worker and worker.leaving),
                    out=bool(worker and pool.health.out(worker)),
                    failing_partners={pair[1].address: why.message for pair, why in out if pair[:-1] == (worker,)},
                )
        return response


def _without_body(request: pb.GenerateRequest) -> pb.GenerateRequest:
    if request.HasField("body"):
        raise invalid("only workers take a body; send it to the router's HTTP port", "body")
    return request


def _make_preparation(request: pb.GenerateRequest) -> PromptSummary:
    """Turns the request into a chat of one token, whose media all have ids."""
    if not request.HasField("chat"):
        raise invalid("only a chat can be prepared", "chat")
    for options in ("sampling", "output", "constraint"):
        request.ClearField(options)
    request.sampling.max_tokens, as_sent = 1, PromptSummary.of(request)
    for _, media in validation.media_parts(request):
        media.uuid = media.uuid or new_media_id()
    return PromptSummary.of(request).also_known_as(as_sent)


def _deadline_check(context: rpc.Context) -> Callable[[], bool]:
    """Gives a test of whether the call's deadline has passed.

    The test says so a little early, since the deadline that the server sees was rounded up and took time to arrive.
    """
    if (seconds := context.time_remaining()) is None:
        return lambda: False
    deadline = time.monotonic() + seconds * 0.99 - _DEADLINE_LAG_SECONDS
    return lambda: time.monotonic() >= deadline


async def _stream(reply: Reply, context: rpc.Context) -> None:
    (answer,) = reply.answers
    if answer.request.whole:
        reply.outbox.gather_seconds = _WHOLE_SECONDS
    batch = await reply.take()
    reply.note_first_token()
    echoed = request_id({REQUEST_ID_HEADER: answer.request.request_id})
    await context.send_initial_metadata(((REQUEST_ID_HEADER, echoed),))
    await context.write(pb.GenerateResponse(prompt=answer.prompt))
    with contextlib.closing(Writes(context.write)) as writes:

        def write_now(_: int, delta: deltas.AnyDelta) -> bool:
            if is_free := writes.is_free():
                writes.start(pb.GenerateResponse(delta=deltas.as_proto(delta)))
            return is_free

        if not answer.request.whole:
            reply.outbox.shortcut = write_now
        while batch:
            for _, delta in batch:
                await writes.write(pb.GenerateResponse(delta=delta))
                reply.outbox.busy_since = time.monotonic()
            batch = await reply.take()
        summary = pb.Summary(usage=answer.usage, legs=answer.legs, times=access_log.current().times()[1])
        await writes.write(pb.GenerateResponse(summary=summary))
