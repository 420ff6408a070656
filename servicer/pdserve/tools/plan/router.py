"""A simulated router. Its decisions are those of `pdserve.router.placement`; only the calls are made up."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from random import Random

from pdserve.contract.speeds import Work
from pdserve.router.config import RouterConfig
from pdserve.router.scheduling import placement
from pdserve.router.scheduling.assignment import Charge
from pdserve.router.scheduling.placement import Options, Placement, Wait
from pdserve.router.scheduling.score import Prompt
from pdserve.router.scheduling.view import Survey
from pdserve.tools.plan.clock import Clock
from pdserve.tools.plan.engine import Served
from pdserve.tools.plan.worker import ROUND_TRIP_SECONDS, View, Worker
from pdserve.worker.capacity.account import Entry
from pdserve.worker.capacity.lending import HEAD_START_SECONDS


def _blocks(answer: Served, view: View) -> int:
    """The blocks that the answer holds at its end."""
    return view.footprint.held(answer.length + answer.left)


class Router:
    """Queues answers, places them, and resumes those that are taken back."""

    def __init__(
        self, clock: Clock, workers: Sequence[Worker], gap: float | None, on_end: Callable[[Served], None], rng: Random
    ) -> None:
        """`gap` is the token gap under `--placement auto`, and otherwise None."""
        self.clock = clock
        self.gap = gap
        self.on_end = on_end
        self._survey = Survey(rng)
        self._queue: deque[Served] = deque()
        self._due = False
        views = [View(worker, self._survey, self.dispatch_soon) for worker in workers]
        self._prefills = [view for view in views if view.role == "prefill"]
        self._decodes = [view for view in views if view.role == "decode"]

    def submit(self, answer: Served) -> None:
        (self._queue.appendleft if answer.tokens or answer.declines else self._queue.append)(answer)
        self.dispatch_soon()

    def dispatch_soon(self) -> None:
        if self._queue and not self._due:
            self._due = True
            self.clock.after(0, self._dispatch)

    def _dispatch(self) -> None:
        while self._admit_one():
            pass
        self._due = False

    def _admit_one(self) -> bool:
        for answer in itertools.islice(self._queue, placement.LOOK_AHEAD):
            prompt = self._prompt(answer)
            placed = self._place(answer, prompt)
            if isinstance(placed, Placement):
                self._queue.remove(answer)
                _Attempt(self, answer, Charge(placed, prompt, self.gap, self.clock.now)).start()
                return True
            if placed is Wait.ROOM:
                break
        return False

    def _prompt(self, answer: Served) -> Prompt:
        request = answer.request
        hits = self._survey.caches.find(request.marks)
        sizes = (1, request.prompt_tokens, request.media, 0)
        overdue = self.clock.now - answer.sent >= RouterConfig.queue_timeout_seconds * placement.OVERDUE_SHARE
        return Prompt(
            *sizes, request.marks, hits, answer.tokens, request.key, declines=answer.declines, overdue=overdue
        )

    def _place(self, answer: Served, prompt: Prompt) -> Placement[View] | Wait:
        blocks, now = _blocks(answer, self._decodes[0]), self.clock.now
        options = Options(self._prefills, self._decodes, lambda view, _: view.worker.has_room(blocks), lambda *_: True)
        if not self._prefills:
            return placement.on_decode(options, prompt, "fallback", now)
        if self.gap is None or answer.tokens:
            return placement.split(options, prompt, "configured", now)
        return placement.auto(options, prompt, self.gap, now)


class _Attempt:
    """The steps of `Flow._attempt`, and the workers' side of them, as events."""

    def __init__(self, router: Router, answer: Served, charge: Charge[View]) -> None:
        self._router = router
        self._clock = router.clock
        self._answer = answer
        self._charge = charge
        self._prefill, self._decode = charge.placement.prefill, charge.placement.decode
        self._blocks = _blocks(answer, self._decode)
        self._entry = self._call(charge.placement.computes)

    def _call(self, view: View) -> Entry:
        return Entry(view.worker.activity, self._charge.hint(view))

    def start(self) -> None:
        answer, worker = self._answer, self._charge.placement.computes.worker
        if ahead := worker.activity.declines(self._entry.hint):
            self._clock.after(ROUND_TRIP_SECONDS, lambda: self._declined(ahead))
            return
        answer.placement = answer.placement or self._charge.placement.name
        self._decode.worker.hold(1, self._blocks)
        self._entry.set(Work.from_proto(self._entry.hint.work), 0 if self._prefill else 1)
        if self._prefill:
            worker.hold(1, 0)
        rendering = 0 if answer.tokens else answer.request.media * worker.machine.speeds.render_seconds
        self._clock.after(rendering, lambda: self._compute(worker))

    def _declined(self, ahead: Work) -> None:
        self._answer.declines += 1
        self._charge.declined(ahead, self._clock.now)
        self._charge.close(self._clock.now)
        self._router.submit(self._answer)

    def _compute(self, worker: Worker) -> None:
        machine, gap, wait = worker.machine, self._router.gap, 0.0
        if self._prefill and gap and machine.speeds.hold_up(worker.activity.backlog, machine.step_tokens) > gap:
            for take_back in list(worker.lent.values()):
                take_back()
                wait = HEAD_START_SECONDS
        self._clock.after(wait, lambda: worker.engine.compute(self._answer, self._computed))

    def _computed(self, cached: int) -> None:
        answer, charge = self._answer, self._charge
        if answer.tokens == 1:
            answer.cached_tokens = cached
        self._entry.has_kv(answer.length - cached)
        charge.computed(answer.length, cached, self._clock.now)
        self._router.dispatch_soon()
        if not self._prefill:
            self._generate()
            return
        charge.leave(self._prefill)
        self._prefill.worker.hold(-1, 0)
        self._entry = self._call(self._decode)
        self._entry.set(Work(), 1)
        charge.handed_over()
        speeds = self._decode.worker.machine.speeds
        self._clock.after(speeds.handoff_seconds - speeds.step_seconds if answer.left else 0, self._loaded)

    def _loaded(self) -> None:
        if self._answer.left:
            self._decode.worker.engine.remember(self._answer.request)
            self._entry.has_kv(self._entry.hint.work.tokens)
            self._charge.loaded()
        self._generate()

    def _generate(self) -> None:
        if not self._answer.left:
            self._close()
            return
        if self._decode.role == "prefill":
            self._decode.worker.lent[self._answer] = self._take_back
        self._decode.worker.engine.generate(self._answer, self._close)

    def _take_back(self) -> None:
        if self._answer.left:
            self._decode.worker.engine.drop(self._answer)
            self._charge.taken_back(self._clock.now)
            self._close()

    def _close(self) -> None:
        worker = self._decode.worker
        worker.lent.pop(self._answer, None)
        self._entry.set(Work(), 0)
        self._charge.close(self._clock.now)
        worker.hold(-1, -self._blocks)
        (self._router.submit if self._answer.left else self._router.on_end)(self._answer)
