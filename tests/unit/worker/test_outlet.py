"""When a decode worker joins tokens, and for how long it holds them. The clock is virtual, so the times are exact."""

import asyncio
import contextlib
from collections import defaultdict

import pytest

from pdserve.contract import deltas
from pdserve.runtime import clock
from pdserve.tools.plan import clock as virtual_clock
from pdserve.worker.services.outlet import CallOutlet, Outlet
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.text.pipeline import Delta, ToolCallPiece
from pdserve_proto.v1 import inference_pb2 as pb

BUSY, TOKENS = 40, 30


def fill(target, delta):
    target.token_ids.extend(delta.token_ids)
    target.text, target.reasoning = delta.text, delta.reasoning
    target.finish_reason = pb.FINISH_REASON_LENGTH if delta.finish else 0
    for call in delta.tool_calls:
        target.tool_calls.add(index=call.index, arguments=call.arguments)


def of_text(position):
    return Delta([position], text=f"{position} ")


def of_every_kind(position):
    if position % 10 < 4:
        return Delta([position], reasoning=f"{position} ")
    if position % 10 < 7:
        return of_text(position)
    return Delta([position], tool_calls=[ToolCallPiece(0, arguments=f"{position} ")])


class Run:
    """Choices that step together, and a router that reads their outlet."""

    def __init__(self, choices, gaps, make=of_text, receipt_seconds=0.001, joins=True, **options):
        self.options = options
        self.made_at, self.read, self.waits, self.messages = [], defaultdict(list), defaultdict(list), 0
        virtual_clock.run(self._run(choices, gaps, make, receipt_seconds, joins))

    async def _run(self, choices, gaps, make, receipt_seconds, joins):
        outlet = Outlet()
        reading = asyncio.create_task(self._read(outlet, receipt_seconds))
        with contextlib.ExitStack() as stack:
            calls = [CallOutlet(outlet, each, joins) for each in range(choices)]
            sends = [stack.enter_context(call.choice(0, fill, **self.options)) for call in calls]
            for position, gap in enumerate(gaps):
                await asyncio.sleep(gap)
                self.made_at.append(clock.now())
                for send in sends:
                    delta = make(position)
                    delta.finish = "length" if position == len(gaps) - 1 else None
                    send(delta)
        outlet.close()
        await reading

    async def _read(self, outlet, receipt_seconds):
        async for message in outlet.messages():
            self.messages += 1
            events = [(event.call_id, event.delta) for event in message.events]
            for call_id, delta in (*events, *deltas.read_columns(message.columns)):
                self.read[call_id].append(deltas.as_proto(delta))
                self.waits[call_id] += [clock.now() - self.made_at[position] for position in delta.token_ids]
            if message.wants_receipt:
                asyncio.get_running_loop().call_later(receipt_seconds, outlet.receipts.take)


@pytest.mark.parametrize("make", [of_text, of_every_kind])
@pytest.mark.parametrize("gaps", [[0.007] * TOKENS, [0.005, 0.002, 0.011, 0.001, 0.3] * 6], ids=["even", "uneven"])
def test_under_load_tokens_are_joined_for_25_ms_at_most_and_the_first_two_and_the_last_never(gaps, make):
    run, unjoined = Run(BUSY, gaps, make), Run(1, gaps, make, joins=False)
    assert len(run.read) == BUSY and run.messages <= TOKENS * 2 / 3
    for call_id, waits in run.waits.items():
        assert max(waits) <= 0.025 and waits[0] == waits[1] == waits[-1] == 0
        assert deltas.join(run.read[call_id]) == deltas.join(unjoined.read[0])


@pytest.mark.parametrize(("choices", "gap", "joins"), [(4, 0.007, True), (BUSY, 0.03, True), (BUSY, 0.007, False)])
def test_nothing_is_held_on_a_quiet_stream_or_for_a_slow_step_or_unasked(choices, gap, joins):
    run = Run(choices, [gap] * TOKENS, joins=joins)
    assert run.messages == TOKENS and run.waits == dict.fromkeys(range(choices), [0] * TOKENS)


@pytest.mark.parametrize(("token_gap", "most_joined"), [(0.015, 1), (0.025, 2), (0.25, 4)])
def test_joining_keeps_to_the_token_gap(token_gap, most_joined):
    run = Run(BUSY, [0.007] * TOKENS, token_gap=token_gap)
    assert max(len(delta.token_ids) for delta in run.read[0]) == most_joined


@pytest.mark.parametrize("make", [of_text, of_every_kind])
def test_a_whole_answer_takes_four_messages_a_second_and_ends_at_once(make):
    run, streamed = Run(1, [0.01] * 200, make, whole=True), Run(1, [0.01] * 200, make)
    assert run.messages <= 11 and max(run.waits[0]) <= 0.25 and run.waits[0][-1] == 0
    assert deltas.join(run.read[0]) == deltas.join(streamed.read[0])


def test_a_router_whose_receipts_come_late_gets_a_message_for_each():
    run = Run(4, [0.005] * 1000, receipt_seconds=0.5)
    assert run.messages < 35 and max(run.waits[0]) <= 0.501
    assert deltas.join(run.read[0]).token_ids == list(range(1000))


async def test_a_call_that_fails_sends_its_tokens_before_its_error():
    outlet = Outlet()
    with CallOutlet(outlet, 1, joins=True).choice(0, fill) as send:
        send(of_text(0))
        with pytest.raises(UnicodeEncodeError):
            send(Delta([1], text="\ud800"))
    outlet.fail(1, ServeError(Kind.INTERNAL, "it failed"))
    tokens, error = (await anext(outlet.messages())).events
    assert (tokens.delta.text, error.error.message) == ("0 ", "it failed")


def in_and_out_of_calls(position):
    kind = "trrtcttcrctt"[position % 12]
    if kind == "c":
        return Delta([position], tool_calls=[ToolCallPiece(position, arguments=f"{position} ")])
    return of_text(position) if kind == "t" else Delta([position], reasoning=f"{position} ")


@pytest.mark.parametrize("receipt_seconds", [0.001, 1], ids=["held", "behind"])
def test_joined_reasoning_text_and_calls_are_read_in_the_models_order(receipt_seconds):
    read = Run(BUSY, [0.005] * 100, in_and_out_of_calls, receipt_seconds).read[0]
    words = "".join(each.reasoning + each.text + "".join(call.arguments for call in each.tool_calls) for each in read)
    assert words.split() == list(map(str, range(100))) and len(read) < 100
