"""What a placed request adds to its workers' views, from the decision until it is over."""

from typing import Generic

from pdserve.contract.speeds import Work
from pdserve.router.scheduling.placement import Placement
from pdserve.router.scheduling.score import OWN_WEIGHT, Prompt, W
from pdserve_proto.v1 import worker_pb2 as wb

# A prompt stays on its worker if other routers have put no more than this ahead of it, besides what its cache saves.
_BEARABLE_SECONDS = 0.05


class Charge(Generic[W]):
    """Counts at once, so that the next request sees this one before any worker has reported it."""

    def __init__(self, placement: Placement[W], prompt: Prompt, gap: float | None, now: float) -> None:
        """`gap` is the token gap under `--placement auto`, and otherwise None."""
        self.placement = placement
        self._prompt = prompt
        self._gap = gap
        self._computes = worker = placement.computes
        self._caches = worker.survey.caches
        self.first_token_seconds = prompt.first_token(worker, now)
        """As predicted."""
        self._work = prompt.work(worker)
        self._marks = prompt.marks.values(with_media=not placement.only_render)
        self._computing, self._streaming = True, False
        self._holding = [each for each in (placement.prefill, placement.decode) if each]
        for each in self._holding:
            each.hold(prompt.choices, now)
        worker.set_backlog(worker.backlog + self._work, now)
        self._others = worker.others
        self._new_marks = self._caches.lacking(worker, self._marks)
        self._caches.note(worker, self._marks, 0)
        if worker.role == "prefill" and (mark := prompt.hits.longest.get(worker)):
            self._caches.used(mark)
        if worker is placement.decode:
            self._stream()

    def _stream(self) -> None:
        if not self._streaming:
            self._streaming = True
            self.placement.decode.streams += self._prompt.choices

    def hint(self, worker: W) -> wb.Hint:
        """For the call to that worker."""
        hint = wb.Hint(router_id=worker.survey.router_id)
        if worker is self._computes:
            hint.MergeFrom(wb.Hint(work=self._work.to_proto(), marks=self._marks, token_gap_seconds=self._gap))
            if self.placement.tentative:
                bearable = _BEARABLE_SECONDS / max(worker.speeds.prompt_token_seconds, 1e-9)
                saved = OWN_WEIGHT * (self._prompt.tokens - self._work.tokens)
                hint.most_tokens_ahead = self._others.tokens + int(worker.ranks * (bearable + saved))
        elif worker is self.placement.decode and self._gap is not None:
            hint.marks.extend(self._prompt.marks.values(with_media=False))
            hint.work.tokens = self._prompt.work(worker).tokens
        return hint

    def declined(self, others: Work, now: float) -> None:
        self._computes.set_others(others, now)

    def computed(self, tokens: int, cached: int, now: float) -> None:
        """The worker's reply has said how long the prompt is, and how much of it was cached."""
        if self._computing:
            self._caches.note(self._computes, (), tokens - cached)
            self._computes.correct(self._prompt.cached(self._computes) * tokens / max(1, self._prompt.tokens), cached)
            self.stop_computing(now)

    def stop_computing(self, now: float) -> None:
        """The prompt is done."""
        if self._computing:
            # Another request with the same beginning may have failed meanwhile, and taken its marks along.
            self._caches.note(self._computes, self._marks, 0)
            self._leave_backlog(now)

    def _leave_backlog(self, now: float) -> None:
        self._computing = False
        self._computes.set_backlog(self._computes.backlog - self._work, now)

    def held_up(self) -> bool:
        """Whether decode is in a prompt so long that a first token sent now would be followed by too long a gap."""
        decode = self.placement.decode
        if self._gap is None or not decode.backlog.prompts:
            return False
        return decode.speeds.hold_up(decode.backlog, decode.info.step_tokens) > self._gap

    def handed_over(self) -> None:
        self._stream()

    def loaded(self) -> None:
        """Decode has the prompt's KV, and so has it cached for the next turn."""
        decode = self.placement.decode
        if self._gap is not None and decode is not self._computes:
            self._caches.note(decode, self._prompt.marks.values(with_media=False), self._prompt.work(decode).tokens)

    def taken_back(self, now: float) -> None:
        """The prompt that the lent worker was needed for may be another router's."""
        self.placement.decode.heavy_at = now

    def leave(self, worker: W | None) -> None:
        if worker in self._holding:
            self._holding.remove(worker)
            worker.let_go(self._prompt.choices)

    def close(self, now: float) -> None:
        if self._computing:
            self._caches.forget(self._computes, self._new_marks)
            self._leave_backlog(now)
        if self._streaming:
            self._streaming = False
            self.placement.decode.streams -= self._prompt.choices
        self.leave(self.placement.prefill)
        self.leave(self.placement.decode)
