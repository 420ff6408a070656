"""While a caller runs its tool, an idle prefill worker computes the answer that called it."""

import asyncio

import pytest

from pdserve.worker.services.precompute import STEP_TOKENS
from pdserve_engine.errors import Kind, ServeError
from tests.integration.fronts.test_dialects import parser  # noqa: F401  It makes a tool call of what follows an @.
from tests.support.cluster import text, until

PRECOMPUTED = "pdserve_precomputed_tokens_total"
CALL, WORDS = "@" + "x" * 400, "x" * 400


def saying(words):
    return text(f"say: {words}", max_tokens=500)


@pytest.mark.parametrize("answer", [CALL, WORDS], ids=["a call", "only text"])
async def test_the_next_turn_finds_an_answer_that_called_a_tool(pair, answer):
    (prefill,) = pair.prefills
    await pair.client.complete(saying(answer))
    await (until(lambda: prefill.metric(PRECOMPUTED)) if answer == CALL else asyncio.sleep(0.1))
    usage = (await pair.client.complete(text(f"say: {answer}{answer} Go on.", max_tokens=1))).summary.usage
    assert usage.cached_tokens == (800 if answer == CALL else 400)


async def test_a_request_stops_it_after_the_step_that_is_under_way(pair):
    (prefill,), go_on = pair.prefills, asyncio.Event()
    stepping = prefill.at("precompute", go_on.wait)
    await pair.client.complete(saying(CALL))
    await stepping.wait()
    rendering = prefill.at("render", lambda: until(lambda: prefill.metric(PRECOMPUTED)))
    other = asyncio.create_task(pair.client.complete(text()))
    await rendering.wait()
    go_on.set()
    assert (await other).text and prefill.metric(PRECOMPUTED) <= STEP_TOKENS


async def test_its_failure_costs_no_request(pair):
    failed = pair.prefills[0].at("precompute", ServeError(Kind.INTERNAL, "broken"))
    await pair.client.complete(saying(CALL))
    await failed.wait()
    assert (await pair.client.complete(text())).text
