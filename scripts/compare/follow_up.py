"""The first token of short turns that follow a long history, and the KV that is moved for them."""

import asyncio
import random

from pdserve.tools.bench import figures
from pdserve.tools.bench.targets.target import BenchRecord
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import counters, shares
from scripts.compare.serving import PAUSE_SECONDS, Figures, timed
from scripts.compare.stack import Stack

CONVERSATIONS, TURNS = 3, 4

_HISTORY, _QUESTIONS = Synthetic(input_tokens=2000), Synthetic(input_tokens=16, turns=1 + TURNS)
_ANSWER_TOKENS = 16


async def _turn(stack: Stack, payload: bytes, records: list[BenchRecord]) -> bytes:
    """Sends one turn, and returns the history with the answer at its end."""
    await asyncio.sleep(PAUSE_SECONDS)
    records.append(record := BenchRecord(answer=[]))
    await stack.sender.one(payload, record)
    stack.summed_up([record], _ANSWER_TOKENS)
    target = stack.sender.target
    answer = target.encode_message({"role": "assistant", "content": "".join(record.answer or ())})
    return target.extended(payload, [answer])


async def _handoffs(stack: Stack) -> int:
    return (await counters.read(stack.recipe.engines, "pdserve_handoffs_total", "outcome"))["created"]


async def measure(stack: Stack) -> Figures:
    """Times follow-up turns. All the openings go first, so that the counters cover only the turns after them."""
    histories = [await _turn(stack, each, []) for each in stack.payloads(_HISTORY, _ANSWER_TOKENS, CONVERSATIONS)]
    target, before = stack.sender.target, await _handoffs(stack)
    records: list[BenchRecord] = []
    async with shares.noted(stack, "follow_up") as found:
        for history in histories:
            for question in _QUESTIONS.questions(random.Random()):
                history = await _turn(stack, target.extended(history, [target.encode_message(question)]), records)
    return {
        "follow_up_first_token_ms": timed(figures.spread(map(figures.first_token, records))).p50,
        "follow_up_turns": len(records),
        "follow_up_handoffs": await _handoffs(stack) - before,
        **found,
    }
