"""Every placement gives one server's tokens, on real engines."""

import contextlib
import itertools
import queue
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdserve.client import Client, Conversation, chat, pb
from pdserve_proto.v1 import worker_pb2 as wb
from scripts.processes import wait_until
from scripts.samples import part, picture, user
from tests.support.engines.real import GREEDY, salt
from tests.support.placing import placed

SEEDS = itertools.count(200_000)
SAMPLING = {"temperature": 0, "ignore_eos": True}


@contextlib.contextmanager
def under_auto(stack):
    """With a gap so wide that no decision hangs on this machine's speed."""
    with (
        stack.other_router([stack.prefill], [stack.decode], "--placement=auto", "--token-gap-ms=60000") as router,
        Client(router.address) as client,
    ):
        yield router, client


@contextlib.contextmanager
def no_room(direct):
    """Reserves every sequence of the decode worker, as another router might."""
    outgoing = queue.SimpleQueue()
    call = direct.decode_stub.DecodeMany(iter(outgoing.get, None))
    everything = {"reservation_id": "all", "choices": direct.decode_info.max_sequences, "tokens": 1, "local": True}
    outgoing.put(wb.DecodeManyRequest(reserve=everything))
    try:
        next(message for message in call if message.granted)
        yield
    finally:
        outgoing.put(None)
        call.cancel()


def ask_about_a_picture(stack, client):
    data = picture(next(SEEDS), 448, 352)
    answer = client.complete(chat("What is this?", images=[data], max_tokens=GREEDY["max_tokens"], **SAMPLING))
    body = {"messages": user("What is this?", part("image", data)), **GREEDY}
    stack.check(body, answer.choices[0].token_ids)
    return answer


def tokens(count, max_tokens):
    sampling = {**SAMPLING, "max_tokens": max_tokens}
    return pb.GenerateRequest(token_ids={"ids": range(100, 100 + count)}, sampling=sampling, cache_salt=salt())


def test_follow_ups_stay_on_decode_which_moves_no_kv(stack):
    opening = "Look." + " And then?" * 300
    with under_auto(stack) as (_, client):
        conversation = Conversation(client, cache_salt=salt(), max_tokens=8, **SAMPLING)
        answer = conversation.ask(opening)
        assert placed(answer) == [("split", "fastest")] * 2
        messages, before = user(opening), stack.prefill.metric("pdserve_handoffs_total")
        for question in ("Why?", "And how?"):
            messages += [{"role": "assistant", "content": answer.text}, *user(question)]
            answer = conversation.ask(question)
            assert set(placed(answer)) == {("decode", "follow_up")}
            assert answer.summary.usage.cached_tokens > answer.summary.usage.prompt_tokens - 256
            stack.check({"messages": messages, **GREEDY, "max_tokens": 8}, answer.choices[0].token_ids)
        assert stack.prefill.metric("pdserve_handoffs_total") == before


def test_decode_does_both_legs_while_prefill_is_the_queue(stack, direct):
    with under_auto(stack) as (_, client), ThreadPoolExecutor(1) as threads:
        stack.prefill.signal(signal.SIGSTOP, "engine")
        try:
            # Whatever the workers' speeds, a prompt that is said to be this long makes prefill the queue.
            blocked = threads.submit(direct.prefill, tokens(100, 1), hint={"work": {"tokens": 10**9}})
            wait_until(lambda: any(each.status.backlog.prompts for each in client.workers()), 20, "the long prompt")
            assert placed(ask_about_a_picture(stack, client)) == [("decode", "prefill_busy")]
        finally:
            stack.prefill.signal(signal.SIGCONT, "engine")
        assert blocked.result().deltas


@pytest.mark.parametrize(
    "sampling", [pytest.param({}, marks=pytest.mark.slow), {"temperature": 1, "seed": 7}], ids=["greedy", "seeded"]
)
def test_prefill_is_lent_while_decode_is_full_and_is_taken_back_for_a_prompt(stack, direct, sampling):
    data, sampling = picture(next(SEEDS), 448, 352), {**SAMPLING, **sampling, "max_tokens": 400}
    request = chat("What is this?", images=[data], **sampling)
    before = stack.prefill.metric("pdserve_taken_back_total")
    with contextlib.ExitStack() as running:
        with no_room(direct):
            router, client = running.enter_context(under_auto(stack))
            assert placed(ask_about_a_picture(stack, client)) == [("prefill", "decode_busy")]
            events = client.generate(request)
            sent = [next(event for event in events if event.HasField("delta"))]
        # Whatever the workers' speeds, a prompt that is said to be this long holds streams up for too long.
        direct.prefill(tokens(100, 1), hint={"work": {"tokens": 10**9}})
        sent += events
        assert stack.prefill.metric("pdserve_taken_back_total") == before + 1
        assert router.metric("pdserve_placements_total", placement="split", reason="resume") == 1
    body = {"messages": user("What is this?", part("image", data)), **GREEDY, **sampling}
    stack.check(body, [token for event in sent for token in event.delta.token_ids])
