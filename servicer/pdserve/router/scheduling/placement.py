"""Where a request's two legs run. These are plain functions of the workers' views."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal

from pdserve.contract.load import Work
from pdserve.contract.speeds import GAP_SHARE
from pdserve.router.scheduling import score
from pdserve.router.scheduling.score import PromptEstimate
from pdserve.router.scheduling.view import W, WorkerView

# A follow-up's new part is small if it takes no more than this share of the token gap.
_SMALL_SHARE = 0.25
# A backlog this deep keeps a prefill worker busy, so later prompts wait in the router for whichever is free first.
_DEEP_SECONDS, _DEEP_PROMPTS = 0.25, 2
# A second by which one stream is held up counts as this many seconds of a first token's wait.
_STREAM_WEIGHT = 0.25
# A GPU computes the small chunk of a prompt in the time that a step waits for the weights anyway, whatever the model's
# size. With the large chunk, a step's fixed time no longer counts for much.
_SMALL_CHUNK, _LARGE_CHUNK = 160, 2048
# Between the two, a chunk takes this share of the time for which its prompt has waited in the router.
_CHUNK_SHARE = 0.05
# A hand-off may take this many times as long as the worker's mean, since some prompts are much longer than others.
_SLOW_HANDOFF = 2
# A prefill worker is lent only if it has mostly been idle, has had no long prompt for a while, and keeps half its room.
_LEND_BUSY, _LEND_QUIET_SECONDS, _LEND_SHARE = 0.3, 10, 0.5
# Its predicted time per token also has to be below this share of the decode worker's.
_LEND_GAIN = 0.9
# A lent worker is taken back once prompts have this share of its time.
_NEEDED_BUSY = 0.8
# A worker that has run only one batch size reports no cost per sequence. This share of a step is assumed instead.
_LEAST_SEQUENCE_SHARE = 0.02
# How many requests are looked at behind one that waits for a free worker.
LOOK_AHEAD = 8
# After this share of `--queue-timeout`, a request gets turns whatever its priority, and may displace lent streams.
OVERDUE_SHARE = 0.1


class Wait(enum.Enum):
    """Why a request has no placement yet."""

    ROOM = enum.auto()
    """No decode worker has room for it."""
    TURN = enum.auto()
    """The request would only queue on a worker, so it goes to whichever is free first. Smaller ones may pass it."""


@dataclass(frozen=True)
class Placement(Generic[W]):
    prefill: W | None
    decode: W
    """The worker that generates the answer, of either role."""
    reason: str
    chunk_tokens: int = 0
    """The prompt tokens that decode computes in one step beside its streams. With 0, its own limit applies."""

    @property
    def name(self) -> Literal["split", "decode", "prefill"]:
        if self.prefill:
            return "split"
        return "prefill" if self.decode.role == "prefill" else "decode"

    @property
    def computes(self) -> W:
        """The worker that computes the prompt."""
        return self.prefill or self.decode


@dataclass(frozen=True)
class Options(Generic[W]):
    """The workers that may serve a request."""

    prefills: Sequence[W]
    decodes: Sequence[W]
    has_room: Callable[[W, bool], bool]
    """Whether a decode worker can take the request. The flag says whether it would load the KV from prefill."""
    pair: Callable[[W, W], bool]


def on_decode(options: Options[W], prompt: PromptEstimate, reason: str, now: float) -> Placement[W] | Wait:
    """Places a request that a flag, a header or a lack of prefill workers keeps on decode."""
    ranked = score.least_loaded_first([worker for worker in options.decodes if options.has_room(worker, False)])
    if not ranked:
        return Wait.ROOM
    light = [worker for worker in ranked if _as_light(worker, ranked[0])]
    differ = ranked[0].load.backlog.prompts or prompt.holders or any(map(prompt.cached, light))
    return Placement(None, score.cheapest(light, prompt, now) if differ else ranked[0], reason)


def split(options: Options[W], prompt: PromptEstimate, reason: str, now: float) -> Placement[W] | Wait:
    """Chooses the prefill worker by its cost, and then the decode worker by its load."""
    return _split(options, options.prefills, score.least_loaded_first(options.decodes), prompt, reason, now)


def _split(
    options: Options[W], prefills: Sequence[W], ranked: Sequence[W], prompt: PromptEstimate, reason: str, now: float
) -> Placement[W] | Wait:
    while prefills and ranked:
        prefill = score.cheapest(prefills, prompt, now)
        for decode in ranked:
            if options.pair(prefill, decode) and options.has_room(decode, True):
                return Placement(prefill, decode, reason)
        alike = not prefill.fleet.standings  # Workers of one kind then have the same partners.
        prefills = [w for w in prefills if w is not prefill and not (alike and w.kind == prefill.kind)]
    return Wait.ROOM


def auto(options: Options[W], prompt: PromptEstimate, gap: float, now: float) -> Placement[W] | Wait:
    """Splits the legs, unless one worker is predicted to do better within the token gap."""
    gap *= GAP_SHARE
    ranked = score.least_loaded_first(options.decodes)
    able = _sparing_lent_streams(options, prompt, gap, now)
    usual = _split(options, able, ranked, prompt, "fastest", now)
    if isinstance(usual, Wait):
        # An idle decode worker has room, which only has to be asked for.
        lent = (
            _lent(options.prefills, None, prompt, gap, now) if all(worker.load.choices for worker in ranked) else None
        )
        return lent or (Wait.TURN if options.prefills and not able else Wait.ROOM)
    prefill = usual.computes
    if follow_up := _follow_up(options, usual, prompt, gap, now):
        return follow_up
    deep = all(_is_deep(worker, now) for worker in able)
    if prefill.load.backlog.prompts and (helper := _helping_decode(options, ranked, prefill, prompt, deep, gap, now)):
        return helper
    # Another router hears first when its own prompt is done, and would take every turn from one that has none there.
    if deep and prefill.load.backlog.prompts > prefill.others.backlog.prompts:
        return Wait.TURN
    if _is_heavy(prompt, prefill, gap):
        prefill.needed_at = now
    return _lent(able, usual.decode, prompt, gap, now) or usual


def starts_late(decode: WorkerView, choices: int, gap: float) -> bool:
    """Whether a first token that is sent now, ahead of these choices' hand-offs, may be followed by too long a gap."""
    if decode.load.backlog.prompts and decode.hold_up(Work()) > gap:
        return True
    return decode.load.streams > choices and decode.speeds.handoff_seconds * _SLOW_HANDOFF > gap


def _as_light(worker: WorkerView, least: WorkerView) -> bool:
    return worker.load.choices <= max(
        least.load.choices * score.LOAD_BOUND[0], least.load.choices + score.LOAD_BOUND[1]
    )


def _keeps_gap(worker: WorkerView, work: Work, gap: float) -> bool:
    return not worker.load.streams or worker.hold_up(work) <= gap


def _is_heavy(prompt: PromptEstimate, worker: WorkerView, gap: float) -> bool:
    return worker.speeds.hold_up(prompt.work(worker), worker.info.step_tokens) > gap


def _is_deep(worker: WorkerView, now: float) -> bool:
    return worker.load.backlog.prompts >= _DEEP_PROMPTS * worker.ranks and worker.wait(now) >= _DEEP_SECONDS


def _sparing_lent_streams(options: Options[W], prompt: PromptEstimate, gap: float, now: float) -> Sequence[W]:
    """The prefill workers that can take the prompt. One that would drop its lent streams for it comes last, and only
    if decode has room for those too or the prompt is overdue."""
    dropping = {w for w in options.prefills if w.load.streams and not _keeps_gap(w, prompt.work(w), gap)}
    if not dropping:
        return options.prefills
    if others := [worker for worker in options.prefills if worker not in dropping and not _is_deep(worker, now)]:
        return others
    # In a passing burst, prompts that fit the gap one at a time take turns instead.
    needed = {w for w in dropping if w.busy(now) > _NEEDED_BUSY or _is_heavy(prompt, w, gap)}
    for worker in needed:
        worker.needed_at = now
    free = sum(max(0, worker.info.max_sequences - worker.load.choices) for worker in options.decodes) - prompt.choices
    return [
        w for w in options.prefills if w not in dropping or (w in needed and (w.load.streams <= free or prompt.overdue))
    ]


def _follow_up(
    options: Options[W], usual: Placement[W], prompt: PromptEstimate, gap: float, now: float
) -> Placement[W] | None:
    """Both legs on the decode worker that has most of the prompt, if the rest is small and it knows the media."""
    prefill, longest = usual.computes, prompt.hits.longest
    holders = [worker for worker in options.decodes if worker in longest]
    split_seconds = prompt.first_token(prefill, now) + usual.decode.speeds.handoff_seconds
    for worker in sorted(holders, key=lambda each: (-longest[each].text_bytes, each.load.choices))[:LOOK_AHEAD]:
        work, speeds = prompt.work(worker), worker.speeds
        small = (
            2 * work.tokens <= prompt.tokens and speeds.computing(work) - speeds.prompt_seconds <= gap * _SMALL_SHARE
        )
        if not (small and _as_light(worker, usual.decode) and _keeps_gap(worker, work, gap)):
            continue
        if worker.wait(now) > split_seconds or worker.overdue(now) or not options.has_room(worker, False):
            continue
        if not prompt.unrendered(worker):
            return Placement(None, worker, "follow_up")
    return None


def _chunk(worker: WorkerView, prompt: PromptEstimate, work: Work, gap: float) -> int | None:
    """The prompt tokens in each step, which are more the longer the queue is. None if any would miss the gap."""
    speeds = worker.speeds
    spare = gap - speeds.hold_up(Work(media=worker.load.backlog.media), 0)
    largest = min(int(spare / speeds.prompt_token_seconds), _LARGE_CHUNK, worker.info.step_tokens)
    if work.media or largest < _SMALL_CHUNK:  # The encoder takes a media item whole.
        return 0 if _keeps_gap(worker, work, gap) else None
    return min(max(_SMALL_CHUNK, int(prompt.waited * _CHUNK_SHARE / speeds.prompt_token_seconds)), largest)


def _cost_on_decode(worker: WorkerView, prompt: PromptEstimate, work: Work, chunk: int, now: float) -> float:
    """The time to the first token, and the weighted time by which the worker's streams are held up."""
    speeds, streams = worker.speeds, worker.load.streams / worker.ranks
    first_token, held = worker.wait(now) + prompt.seconds(worker, work), speeds.computing(work)
    if chunk and streams:
        step = speeds.step(streams)
        steps = math.ceil((worker.load.backlog.tokens / worker.ranks + work.tokens) / chunk)
        first_token = max(first_token, steps * step)
        held = max(0, work.tokens * (speeds.prompt_token_seconds - step / chunk))
    return first_token + held * streams * _STREAM_WEIGHT


def _helping_decode(
    options: Options[W], ranked: Sequence[W], prefill: W, prompt: PromptEstimate, deep: bool, gap: float, now: float
) -> Placement[W] | None:
    """Both legs on a decode worker, while prefill is the queue."""

    def able() -> Iterator[tuple[float, W, int]]:
        for worker in ranked[:LOOK_AHEAD]:
            chunk = _chunk(worker, prompt, work := prompt.work(worker), gap)
            if chunk is not None and not worker.overdue(now) and options.has_room(worker, False):
                yield _cost_on_decode(worker, prompt, work, chunk, now), worker, chunk

    if not (best := min(able(), key=lambda each: each[0], default=None)):
        return None
    cost, worker, chunk = best
    if cost < prompt.first_token(prefill, now) + worker.speeds.handoff_seconds or (deep and not _is_deep(worker, now)):
        return Placement(None, worker, "prefill_busy", chunk_tokens=chunk)
    return None


def _pace(worker: WorkerView, streams: int, now: float) -> float:
    """The seconds per token of one more stream: its own step, and what it adds to the other streams' steps."""
    speeds = worker.speeds
    each = max(speeds.step_sequence_seconds, speeds.step_seconds * _LEAST_SEQUENCE_SHARE)
    return (speeds.step_seconds + each * (2 * streams / worker.ranks + 1)) / max(0.1, 1 - worker.busy(now))


def _lent(
    prefills: Sequence[W], decode: W | None, prompt: PromptEstimate, gap: float, now: float
) -> Placement[W] | None:
    """Both legs on an idle prefill worker, while decode is the queue. With no `decode`, none has room."""
    if decode and not decode.load.choices:
        return None
    for worker in sorted(prefills, key=lambda each: (each.load.streams, each.load.backlog.prompts))[:LOOK_AHEAD]:
        info, work = worker.info, prompt.work(worker)
        roomy = worker.load.streams + prompt.choices <= info.max_sequences * _LEND_SHARE
        kv_share = prompt.choices * worker.footprint.peak(prompt.tokens) * worker.ranks / info.kv_blocks
        quiet = now - worker.needed_at >= _LEND_QUIET_SECONDS and worker.busy(now) <= _LEND_BUSY
        if not (info.lends and roomy and quiet and worker.free_kv - kv_share >= _LEND_SHARE):
            continue
        if worker.hold_up(work) > gap or worker.overdue(now):
            continue
        if not decode or (
            worker.load.streams < decode.load.choices
            and _pace(worker, worker.load.streams, now) < _LEND_GAIN * _pace(decode, decode.load.choices, now)
        ):
            return Placement(None, worker, "decode_busy")
    return None
