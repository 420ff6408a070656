"""KV in RAM and on disk: agents that overflow the GPU's cache, a video after a restart, and what the tiers cost."""

import statistics
from dataclasses import dataclass

from pdserve.tools.bench.targets.target import BenchRecord, Body
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import serving, turns
from scripts.compare.serving import Figures
from scripts.compare.stack import Stack
from scripts.paced import pace

# The cache is a quarter of an H100's, so that a round without tiers takes a quarter of the time.
# RAM holds every history.
CACHE_TOKENS, RAM_TOKENS = 90_000, 540_000
AGENTS, HISTORY_TOKENS, NEW_TOKENS, ANSWER_TOKENS = 12, 30_000, 200, 8
_MESSAGES = 50
_UNIQUE, _REQUESTS, _CALLERS = Synthetic(input_tokens=2000), 96, 16


@dataclass(frozen=True)
class Agents:
    """Histories that every stack is sent. The agents take turns, so each comes back after all the others."""

    histories: list[list[Body]]

    @classmethod
    def new(cls) -> "Agents":
        return cls([turns.text_history(_MESSAGES, HISTORY_TOKENS) for _ in range(AGENTS)])

    async def show(self, stack: Stack) -> Figures:
        return {"agents_new_first_token_ms": (await self.ask(stack))["agents_first_token_ms"]}

    async def ask(self, stack: Stack) -> Figures:
        records: list[BenchRecord] = []
        for history in self.histories:
            result = turns.tool_result(NEW_TOKENS)
            payload = stack.sender.target.encode({"messages": [*history, result], **stack.options(ANSWER_TOKENS)})
            records += await stack.sender.at_concurrency([payload], 1)
        stack.summed_up(records, ANSWER_TOKENS)
        return {"agents_first_token_ms": 1000 * statistics.fmean(each.chunks[0] - each.sent for each in records)}


def engine() -> Figures:
    seconds = pace.link_seconds(HISTORY_TOKENS, pace.BUS_BYTES_PER_SECOND)
    return {"agents_first_token_ms": 1000 * (seconds + pace.step_seconds([(HISTORY_TOKENS, NEW_TOKENS)]))}


async def unique(stack: Stack) -> Figures:
    records = await stack.sender.at_concurrency(stack.payloads(_UNIQUE, ANSWER_TOKENS, _REQUESTS), _CALLERS)
    return {"unique_per_second": stack.summed_up(records, ANSWER_TOKENS).requests_per_second}


async def about(stack: Stack, name: str, video: Body) -> Figures:
    return await serving.one_by_one(stack, name, [stack.question_about(video)])
