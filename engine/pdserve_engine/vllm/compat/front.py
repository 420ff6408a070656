"""What the worker's own process takes from vLLM's private parts, or from a place that depends on the release."""

import asyncio
import contextlib
import functools
import importlib
import traceback
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import Executor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import msgspec
from vllm.entrypoints.openai.responses import utils as responses
from vllm.multimodal.media import connector
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.async_llm import AsyncLLM

from pdserve_engine.vllm.compat import decoded, releases
from pdserve_engine.vllm.compat.checks import hooks
from pdserve_engine.vllm.compat.core import calls

# Time enough for a first token to pass through a router that shares this machine.
_AFTERWARDS_SECONDS = 0.006
# vLLM skips an output whose request it does not know. Each has to keep its place, by which 0.36 finds its logprobs.
_TAKEN = SimpleNamespace(request_id="")

cli_args: Any = importlib.import_module(releases.installed().cli_args)


def media_threads() -> Executor:
    threads: Executor = connector.global_thread_pool
    return threads


def media_has_no_place(error: Exception) -> bool:
    """Whether the error means that a media item has no placeholder. Before 0.35, vLLM only asserts this."""
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return functions[-1:] == [hooks.PLACES_MEDIA]


def record_afterwards(llm: AsyncLLM) -> None:
    """Delays vLLM's recording of a step's metrics, which would otherwise hold up prefill's first tokens."""
    loop, record = asyncio.get_running_loop(), llm.logger_manager.record
    llm.logger_manager.record = lambda **stats: loop.call_later(_AFTERWARDS_SECONDS, functools.partial(record, **stats))


def rank_count(llm: AsyncLLM) -> int:
    """The number of data-parallel ranks that this process sends requests to."""
    return len(llm.engine_core.core_engines)


async def abort_on_every_rank(llm: AsyncLLM, request_id: str) -> None:
    """Sends an abort straight to each engine core, since AsyncLLM drops an abort for a finished request."""
    for rank in llm.engine_core.core_engines:
        await llm.engine_core._send_input(EngineCoreRequestType.ABORT, [request_id], rank)


async def reports(llm: AsyncLLM) -> list[calls.Report]:
    return msgspec.convert(await llm.engine_core.call_utility_all_async(calls.REPORT), list[calls.Report])


async def empty_caches(llm: AsyncLLM) -> bool:
    return all(await llm.engine_core.call_utility_all_async(calls.EMPTY_CACHES))


async def empty_folders(llm: AsyncLLM) -> bool:
    return all(await llm.engine_core.call_utility_all_async(calls.EMPTY_FOLDER))


class CacheGroup(msgspec.Struct, frozen=True):
    """Layers whose KV is managed together."""

    kind: str
    block_size: int
    sliding_window: int | None


async def cache_groups(llm: AsyncLLM) -> list[CacheGroup]:
    return msgspec.convert(await llm.engine_core.call_utility_async("get_kv_cache_group_metadata"), list[CacheGroup])


@dataclass(frozen=True)
class Handshake:
    """What this engine tells a NIXL peer. Only the running engine knows its backend and layout."""

    digest: str
    attention_backend: str
    layout: str
    block_bytes: Sequence[int]
    """The size of a block on each rank."""


async def handshake(llm: AsyncLLM) -> Handshake:
    ranks = await llm.collective_rpc("get_kv_connector_handshake_metadata")
    payloads = [payload for rank in ranks if rank for payload in rank.values()]
    # From 0.35 on, an engine with several connectors lists the payload of each. NIXL's is the first.
    payloads = [payload["metadata"][0] if "metadata" in payload else payload for payload in payloads]
    agent_type = decoded.agent(releases.installed())
    agents = [msgspec.msgpack.decode(payload["agent_metadata_bytes"], type=agent_type) for payload in payloads]
    sizes = [agent.block_bytes for agent in agents]
    return Handshake(payloads[0]["compatibility_hash"], agents[0].attn_backend_name, agents[0].kv_cache_layout, sizes)


@contextlib.contextmanager
def diverted(collector: Any, put: Callable[[Any], None]) -> Iterator[None]:
    """Within the block, vLLM's output handler gives a request's outputs to `put` and not to its collector."""
    collector.put = put
    try:
        yield
    finally:
        del collector.put


class StepReader:
    """Reads each step's outputs ahead of vLLM's output processor, and takes out those that bring only tokens.

    They still go into vLLM's statistics. All else that the processor would do for them is to build an output.
    """

    def __init__(self, llm: AsyncLLM) -> None:
        self._processor = llm.output_processor
        self._process = self._processor.process_outputs
        self._takers: dict[str, tuple[Any, Callable[[list[int]], None]]] = {}
        self._processor.process_outputs = self._read

    def _read(self, outputs: list[Any], timestamp: float | None, stats: Any, *rest: Any, **named: Any) -> Any:
        takers, count = self._takers, self._processor._update_stats_from_output
        others: list[Any] = []
        for output in outputs:
            if (taker := takers.get(output.request_id)) and output.finish_reason is None and output.new_token_ids:
                state, take = taker
                count(state, output, timestamp, stats)
                take(output.new_token_ids)
                others.append(_TAKEN)
            else:
                others.append(output)
        return self._process(others, timestamp, stats, *rest, **named)

    @contextlib.contextmanager
    def bare_tokens(self, request_id: str, take: Callable[[list[int]], None]) -> Iterator[None]:
        """Within the block, a step that brings only tokens goes to `take`. The request has had its first output."""
        state = self._processor.request_states.get(request_id)
        if state and state.stream_interval <= 1 and state.logprobs_processor.logprobs is None:
            self._takers[request_id] = (state, take)
        try:
            yield
        finally:
            self._takers.pop(request_id, None)


def grammar_is_parsers(request: Any) -> bool:
    """Whether a request's constraint came from the tool parser. In 0.32, only a chat request records that."""
    return bool(getattr(request, "_grammar_from_parser", False))


def set_grammar_is_parsers(request: Any, value: bool) -> None:
    request._grammar_from_parser = value


def tool_search_names(tools: Any) -> Set[str]:
    """The names by which the model calls those of a Responses request's tools that search for more."""
    names: Set[str] = responses.tool_search_names(tools) if releases.installed().tool_search else set()
    return names
