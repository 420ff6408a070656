"""The ways that a worker comes by a prompt: from a request, or from a continuation and its media identity."""

import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import Counter

from pdserve.contract import validation
from pdserve.contract.affinity import affinity_key
from pdserve.runtime.time_slice import pace
from pdserve.telemetry import logs, tracing
from pdserve.worker.adapters import Adapters
from pdserve.worker.capacity.meter import Meter
from pdserve.worker.media import media_ids
from pdserve.worker.media.fetch import Fetcher, is_url
from pdserve.worker.media.files import Scope
from pdserve.worker.metrics import WorkerMetrics
from pdserve.worker.prompts.arrivals import Arrivals
from pdserve.worker.prompts.reading import RequestReader, using_callers_field_names, with_salted_digests
from pdserve_engine import cache_names, limits, progress, token_memory
from pdserve_engine.budget import CLAIMANT, Budget, Claimant
from pdserve_engine.envelope import Unreadable, digest, pack, unpack
from pdserve_engine.errors import Kind, ServeError, invalid
from pdserve_engine.handoff import pairing_digest
from pdserve_engine.process.tasks import Background
from pdserve_engine.protocol import NO_AIDS, Aids, Renderer
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.types import Job, LoadedMedia, Media, ModelFacts, Plan, Prompt, Reading
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import worker_pb2 as wb

logger = logging.getLogger(__name__)

# Processed media is large, so only this many requests may hold any. One tenant gets 32 of the places at most.
_MEDIA_REQUESTS, _RESERVED_REQUESTS = 36, 8
_TOKENS_BETWEEN_YIELDS = 32
_ARRIVAL_BITS = 48


PromptCall = wb.PrefillRequest | wb.DecodeRequest | wb.RenderRequest


class MediaTally:
    """What one call's router is told of its rendering: the items processed, the files to know of, and the times."""

    def __init__(self, total: Counter) -> None:
        self.count = 0
        self.files: Sequence[wb.NamedMedia] = ()
        self.times = pb.Times()
        self._total = total

    def add(self) -> None:
        self.count += 1
        self._total.inc()


class _PackedPlan(Struct):
    plan: Plan
    pairing: str
    prompt_digest: str


class _PackedIdentity(Struct):
    identity: bytes
    prompt_digest: str


def _tenant(call: PromptCall) -> str:
    """The tenant whose private caches the call uses. Empty if it uses the caches that all callers share."""
    return digest(f"tenant {call.caller}".encode()) if call.private_caches else ""


def _digest(prompt: Prompt) -> str:
    return prompt.plan.kv_digest(prompt.token_ids)


def engine_priority(prompt: Prompt, arrival_micros: int) -> int:
    """The one 64-bit number that the engine sorts by: the caller's priority, with the arrival in the low bits."""
    priority = max(-limits.ENGINE_PRIORITY, min(prompt.plan.priority, limits.ENGINE_PRIORITY))
    return (priority << _ARRIVAL_BITS) + (arrival_micros >> 4) % (1 << _ARRIVAL_BITS)


def make_job(prompt: Prompt, choice: wb.OpenChoice, arrival_micros: int, hint: wb.Hint | None = None) -> Job:
    priority = engine_priority(prompt, arrival_micros)
    return Job(
        prompt,
        choice.index,
        list(choice.token_ids),
        priority,
        tracing.headers() or None,
        tier=hint.tier if hint else "",
    )


def without_prompt_logprobs(prompt: Prompt) -> Prompt:
    return replace(prompt, plan=replace(prompt.plan, prompt_logprobs=None))


class Prompts:
    """Renders prompts, and packs and unpacks their plans and identities."""

    def __init__(
        self,
        renderer: Renderer,
        facts: ModelFacts,
        fetcher: Fetcher,
        metrics: WorkerMetrics,
        meter: Meter,
        adapters: Adapters,
    ) -> None:
        self.memory = renderer.memory
        self.files = files = fetcher.files
        self.pairing = pairing_digest(facts)
        self._renderer = renderer
        self._facts = facts
        self._metrics = metrics
        self._meter = meter
        self._adapters = adapters
        self._fetcher = fetcher
        self._reader = RequestReader(renderer, facts)
        self._media_slots = Budget(_MEDIA_REQUESTS, _RESERVED_REQUESTS)
        self._in_line: list[progress.Progress] = []
        """The calls that are being rendered, oldest first."""
        for shelf in (self.memory.tensors, self.memory.identities, files.files, files.names):
            metrics.memory_bytes.labels(shelf.kind).set_function(functools.partial(getattr, shelf, "currsize"))
        for stage, budget in (("decoded", self.memory.decoded), ("processed", self.memory.processed)):
            metrics.pixels.labels(stage, "held").set_function(budget.held)
            metrics.pixels.labels(stage, "waiting").set_function(budget.wanted)
        self.memory.on_video = lambda way: metrics.videos.labels(way).inc()
        self.memory.on_stored = lambda kind, found: metrics.stored.labels(kind, "hit" if found else "miss").inc()
        metrics.token_memory_bytes.set_function(renderer.token_memory.bytes)
        renderer.token_memory.on_lookup = lambda outcome, tokens: metrics.tokenized.labels(outcome).inc(tokens)

    def forget(self) -> None:
        """Empties the memories of media and of tokens."""
        self.memory.clear()
        self._renderer.token_memory.clear()

    async def render(
        self,
        call: wb.PrefillRequest | wb.DecodeRequest,
        holding: contextlib.AsyncExitStack,
        tally: MediaTally,
        expected: Prompt | None = None,
        aids: Callable[[Reading, Plan], Aids] | None = None,
    ) -> Prompt:
        """Renders a call's request. With `expected`, it only gets that prompt's media again, and must match it.

        The media counts against the worker's bounds until `holding` is closed.
        """
        request = call.request
        adapter = expected.plan.adapter if expected else self._adapters.resolve(request.model, call.hint.weights)
        started = time.monotonic()

        def named(plan: Plan) -> Plan:
            """Adds the salt and adapter that name the plan's KV, and the affinity and priority that place it."""
            salt = cache_names.private(plan.cache_salt or "", tenant) if (tenant := _tenant(call)) else plan.cache_salt
            affinity = int.from_bytes(affinity_key(request)[:4])
            return replace(plan, cache_salt=salt, adapter=adapter, affinity=affinity, priority=request.priority)

        def aids_for(reading: Reading) -> Aids:
            salt = reading.request.fields.get("cache_salt")
            return aids(reading, named(Plan(n=1, max_tokens=1, cache_salt=salt))) if aids else NO_AIDS

        async with self._rendering(call, holding, tally, expected, aids_for) as (reading, files, media, given):
            prompt = await self._renderer.render(reading, media, tally.add, given)
        self._meter.rendered(tally.count, seconds := time.monotonic() - started)
        tally.times.process_seconds = seconds - tally.times.fetch_seconds
        if expected is None:
            if prompt.plan.n != validation.choice_count(request):
                raise invalid(f"the body asks for {prompt.plan.n} choices, which sampling.n must say too", "n")
            digests = {"media_digests": [item.digest for item in media], "file_digests": [it.digest for it in files]}
            plan = replace(named(prompt.plan), whole=request.whole, **digests)
            tally.files = media_ids.report(reading.media, files)
            return replace(prompt, plan=plan, ignored=reading.ignored)
        if prompt.token_ids != expected.token_ids:
            raise ServeError(Kind.DIVERGED, "the prompt rendered differently the second time")
        return replace(expected, media=prompt.media)

    async def inspect(self, call: wb.RenderRequest) -> wb.RenderResponse:
        self._adapters.resolve(call.request.model)
        tally = MediaTally(self._metrics.media)
        async with (
            contextlib.AsyncExitStack() as holding,
            self._rendering(call, holding, tally) as (reading, files, media, _),
        ):
            # The context length bounds every other prompt.
            size = call.request.ByteSize() - sum(len(item.source or "") for item in reading.media)
            limits.at_most(size, limits.TOKENIZE_BYTES, "the request's size in bytes, without its media,")
            inspected = await self._renderer.inspect(reading, media, tally.add)
        return wb.RenderResponse(
            token_ids=inspected.token_ids,
            reply_json=inspected.reply,
            ignored_fields=reading.ignored,
            max_model_len=self._facts.max_model_len,
            media=media_ids.report(reading.media, files),
        )

    @contextlib.asynccontextmanager
    async def _rendering(
        self,
        call: PromptCall,
        holding: contextlib.AsyncExitStack,
        tally: MediaTally,
        expected: Prompt | None = None,
        aids_for: Callable[[Reading], Aids] = lambda _: NO_AIDS,
    ) -> AsyncIterator[tuple[Reading, Sequence[LoadedMedia], Sequence[LoadedMedia], Aids]]:
        """Reads the request and fetches its files. The block renders them, under digests that cover its options."""
        with self._metrics.render.time(), self._lined_up():
            reading = await self._reader.read(call.request)
            token_memory.SCOPE.set(digest(repr((_tenant(call), reading.request.fields.get("cache_salt"))).encode()))
            with using_callers_field_names(reading), tracing.span("media" if reading.media else "render") as span:
                span.set_attribute("pdserve.media.count", len(reading.media))
                began, aids = time.monotonic(), aids_for(reading) if reading.media else NO_AIDS
                arrivals = Arrivals(reading.media)
                if aids.early and any(is_url(item.source) for item in reading.media):
                    tasks = await holding.enter_async_context(Background())
                    tasks.spawn(arrivals.follow(functools.partial(self._begin, call, tally, aids)))
                files = await self._fetch(call, reading, holding, expected, arrivals.add) if reading.media else []
                tally.times.fetch_seconds = time.monotonic() - began
                media = with_salted_digests(reading, files, _tenant(call))
                if expected and [item.digest for item in media] != list(expected.plan.media_digests):
                    raise ServeError(Kind.DIVERGED, "the media changed while the request was being served")
                CLAIMANT.set(Claimant(call.caller, holding))
                if media:
                    await holding.enter_async_context(self._media_slots.holding(call.caller, 1))
                yield reading, files, media, aids
        self._metrics.media_items.inc(len(media))

    async def _begin(self, call: PromptCall, tally: MediaTally, aids: Aids, first: Sequence[LoadedMedia]) -> None:
        """Works on the request's first files while the rest are being fetched. Rendering uses a reading up."""
        if aids.early and aids.early.is_wanted():
            reading = await self._reader.read(call.request)
            async with contextlib.AsyncExitStack() as holding:
                CLAIMANT.set(Claimant(call.caller, holding))
                await self._renderer.begin(reading, with_salted_digests(reading, first, _tenant(call)), tally.add, aids)

    @contextlib.contextmanager
    def _lined_up(self) -> Iterator[None]:
        """Counts a finished rendering as progress for every later call, since all wait for vLLM's few threads."""
        self._in_line.append(call := progress.current())
        try:
            yield
            for later in self._in_line[self._in_line.index(call) :]:
                later.marks += 1
        finally:
            self._in_line.remove(call)

    async def _fetch(
        self,
        call: PromptCall,
        reading: Reading,
        holding: contextlib.AsyncExitStack,
        expected: Prompt | None,
        on_loaded: Callable[[Media, LoadedMedia], None],
    ) -> Sequence[LoadedMedia]:
        scope = Scope(call.caller, reading.request.fields.get("cache_salt", ""))
        settled = await media_ids.take(self.files, scope, call.named_media)
        earlier = expected.plan.file_digests if expected else ()
        self._meter.fetching += 1
        try:
            loading = self._fetcher.load(reading.media, scope, settled, earlier, on_loaded)
            return await holding.enter_async_context(loading)
        finally:
            self._meter.fetching -= 1

    def pack_plan(self, prompt: Prompt) -> bytes:
        # Whoever resumes has the prompt's logprobs already.
        return pack(_PackedPlan(without_prompt_logprobs(prompt).plan, self.pairing, _digest(prompt)))

    def unpack(self, continuation: wb.Continuation) -> Prompt:
        """The continuation's prompt, as yet without its media."""
        try:
            opened = unpack(continuation.plan, _PackedPlan)
        except Unreadable as error:
            raise invalid(f"the plan cannot be read: {error}", "plan") from None
        prompt = Prompt(opened.plan, continuation.prompt_token_ids[:])
        if opened.pairing != self.pairing or opened.prompt_digest != _digest(prompt):
            raise invalid("the plan is for another prompt, another model or other settings", "plan")
        if (adapter := prompt.plan.adapter) and not self._adapters.use(adapter):
            raise invalid(f"this worker does not have the adapter {adapter.name!r} with the same weights", "plan")
        return prompt

    def resume(self, continuation: wb.Continuation, ahead: Prompt | None = None) -> Prompt:
        """Unpacks a continuation, and checks its choices. A prompt that came `ahead` stands in for its own."""
        if ahead and (continuation.plan or continuation.prompt_token_ids):
            raise invalid("leave out the plan and the prompt's ids, which were sent ahead", "plan")
        prompt = ahead or self.unpack(continuation)
        indices = {choice.index for choice in continuation.choices}
        if not indices or len(indices) != len(continuation.choices) or max(indices) >= prompt.plan.n:
            raise invalid(f"give each open choice once, with an index below {prompt.plan.n}", "choices")
        if any(max(choice.token_ids, default=0) >= self._facts.vocab_size for choice in continuation.choices):
            raise invalid("a choice has a token that is not in the vocabulary", "choices")
        return prompt

    async def pipeline(self, prompt: Prompt, choice: wb.OpenChoice) -> Pipeline:
        """The choice's text pipeline, as it stood after the tokens that the caller has."""
        if prompt.plan.n > 1:  # With many tools, each choice's parser takes long to make.
            await pace()
        pipeline = self._renderer.pipeline(prompt, choice.index)
        sent: Sequence[int] = choice.token_ids
        for count, token_id in enumerate(sent, 1):
            if not pipeline.catch_up(token_id):
                raise invalid(f"choice {choice.index} has already finished", "choices")
            if count % _TOKENS_BETWEEN_YIELDS == 0:
                await pace()
        return pipeline

    def build_identity(self, prompt: Prompt) -> bytes:
        """Packs the prompt's media identity. Returns no bytes, and does not fail, if it cannot be built."""
        with tracing.span("identity") as span:
            try:
                identity = pack(_PackedIdentity(self._renderer.identify(prompt), _digest(prompt)))
            except Exception as error:  # noqa: BLE001  No request fails for its identity.
                self._dropped("built", error, span)
                return b""
        self._metrics.identities.labels("built").inc()
        return identity

    def restore_identity(self, prompt: Prompt, identity: bytes) -> Prompt | None:
        """The prompt with the identity's media. Returns None if the identity is unreadable or does not fit."""
        with tracing.span("identity") as span:
            try:
                opened = unpack(identity, _PackedIdentity)
                if opened.prompt_digest != _digest(prompt):
                    raise ValueError("the identity belongs to another prompt")
                media = self._renderer.restore(opened.identity, prompt.token_ids)
            except Exception as error:  # noqa: BLE001  No request fails for its identity.
                self._dropped("used", error, span)
                return None
        self._metrics.identities.labels("used").inc()
        return replace(prompt, media=media)

    def _dropped(self, verb: str, error: Exception, span: tracing.Span) -> None:
        self._metrics.identities.labels("dropped").inc()
        span.record_exception(error, {"pdserve.identity.dropped": True})
        logger.warning(
            "the media identity of request %r could not be %s (%s); decode will reprocess the media",
            logs.REQUEST_ID.get(),
            verb,
            type(error).__name__,
            exc_info=error,
        )
