"""One request's outputs, from vLLM's collector."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.types import Candidate, Output, Row
from pdserve_engine.vllm import failures
from pdserve_engine.vllm.compat import front

_GUARD_FAILURES = {
    Kind.INVALID_REQUEST.name: "the schema, regex or grammar does not compile, or does not allow the tokens so far",
    Kind.HANDOFF_REFUSED.name: "the hand-off is refused: it has expired",
    Kind.PREEMPTED.name: "the KV cache had no room for the request",
    Kind.KV_LOAD_FAILED.name: "the KV transfer failed, or was not done before the hand-off expired",
}


class MediaMissed(ServeError):
    """The engine had to compute a part of an item of which it had only the identity."""

    def __init__(self, computed: int) -> None:
        super().__init__(Kind.MEDIA_NEEDED, "the prompt ends inside a media item, so decode needs the media itself")
        self.computed = computed


def _rows(positions: Sequence[Mapping[int, Any] | None]) -> Sequence[Row]:
    return [[Candidate(i, entry.logprob, entry.rank or 0) for i, entry in (row or {}).items()] for row in positions]


def _failure(reason: Any) -> ServeError:
    if isinstance(reason, int):
        return MediaMissed(reason)
    if reason in _GUARD_FAILURES:
        return ServeError(Kind[reason], _GUARD_FAILURES[reason])
    return ServeError(Kind.INTERNAL, "the engine failed the request; its log has the cause")


class VllmStream:
    def __init__(self, steps: front.StepReader, collector: Any, on_close: Callable[["VllmStream"], None]) -> None:
        self._steps = steps
        self._collector = collector
        self._on_close = on_close
        self._started = False
        self._first: Output | None = None
        self.request_id: str = collector.request_id
        self.finished = False
        self.failure: ServeError | None = None
        self.transfer_params: Mapping[str, Any] | None = None

    async def start(self) -> None:
        """Waits for the first output, which `next` then returns."""
        self._first = await self.next()

    async def next(self) -> Output:
        if first := self._first:
            self._first = None
            return first
        if self.failure:
            raise self.failure
        with failures.typed():
            return self._read(await self._collector.get())

    async def pump(self, take: Callable[[Output], bool]) -> None:
        if self.failure:
            raise self.failure
        done = asyncio.get_running_loop().create_future()

        def put(result: Any) -> None:
            if done.done():
                return
            try:
                if isinstance(result, Exception):
                    raise failures.classify(result)
                if take(Output(result) if isinstance(result, list) else self._read(result)):
                    done.set_result(None)
                elif self.failure:
                    raise self.failure
            except Exception as error:  # noqa: BLE001  It would end vLLM's output handler. `done` raises it.
                done.set_exception(error)

        with failures.typed():
            if waiting := self._collector.get_nowait():
                put(waiting)
        with front.diverted(self._collector, put), self._steps.bare_tokens(self.request_id, put):
            await done

    def _read(self, result: Any) -> Output:
        choice = result.outputs[0]
        output = Output(choice.token_ids, _rows(choice.logprobs) if choice.logprobs else ())
        if not self._started:
            self._started = True
            output.cached_tokens = result.num_cached_tokens or 0
            output.created_cache_tokens = result.num_cache_creation_tokens or 0
            output.prompt_rows = _rows(result.prompt_logprobs or ())[1:]
        if result.finished:
            self.finished, self.transfer_params = True, result.kv_transfer_params
            if choice.finish_reason == "stop":
                output.stopped, output.stop_token_id = True, choice.stop_reason
            elif choice.finish_reason == "repetition":
                output.stopped = output.repeated = True
            elif choice.finish_reason != "length":
                self.failure = _failure(choice.stop_reason)
                if not choice.token_ids:  # Any tokens are delivered first, and the next read raises.
                    raise self.failure
        return output

    def close(self) -> None:
        self._on_close(self)
