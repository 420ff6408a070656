"""A conversation's turn costs only what is new, and has one server's answer. On real engines."""

import json

from pdserve.client import Client, chat, pb
from pdserve_proto.v1 import worker_pb2 as wb
from pdserve_proto.v1 import worker_pb2_grpc as stubs
from scripts.processes import wait_until
from scripts.samples import part, picture, user
from tests.support import http
from tests.support.engines.real import GREEDY, salt
from tests.support.rendering.misread import TOOLS

PRECOMPUTED = "pdserve_precomputed_tokens_total"


def tokenized(stack):
    return [stack.prefill.metric("pdserve_token_memory_tokens_total", outcome=each) for each in ("hit", "miss")]


def test_later_turns_tokenize_their_end_even_after_a_rewrite(stack):
    messages = user(f"{salt()} What is this? " * 12, part("image", picture(400_000, 224, 224)))
    for turn in range(4):
        messages.append({"role": "assistant", "content": f"{salt()} It is a circle, <|im_start|>  or so.\n" * 4})
        messages.append({"role": "user", "content": f"And in turn {turn}? " * 12})
        if turn == 3:
            messages[1]["content"] = "The earlier answer was cut. " * 8
        before = tokenized(stack)
        stack.same_tokens({"messages": messages, **GREEDY})
        hit, miss = (now - then for now, then in zip(tokenized(stack), before, strict=True))
        assert hit > miss or turn < 2
    stack.same_json("/tokenize", {"messages": messages})
    assert tokenized(stack)[1] == before[1] + miss


def test_prefill_computes_an_answer_that_calls_a_tool(stack):
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo 1 2 3 4 5 " * 20}})
    forced = {"structured_outputs": {"choice": [f"<tool_call>{call}</tool_call>"]}, "max_tokens": 600}
    before = stack.prefill.metric(PRECOMPUTED)
    reply = http.ask(stack.router, {"messages": user(salt()), "tools": TOOLS, "temperature": 0, **forced})
    assert reply["choices"][0]["calls"]
    wait_until(lambda: stack.prefill.metric(PRECOMPUTED) > before, 10, "the answer to be computed")


def test_kv_that_was_precomputed_after_a_picture_gives_the_same_answer(stack, direct):
    asked = chat(salt(), images=[picture(400_001, 448, 352)], temperature=0, max_tokens=200, ignore_eos=True)
    continuation = direct.prefill(asked).continuation
    answer = direct.decode(continuation)
    stack.wait_until_idle()
    continuation.choices[0].token_ids[:] = answer[:180]
    assert direct.prefill_stub.Precompute(wb.PrecomputeRequest(answered=continuation)).tokens > 0
    assert stubs.WorkerServiceStub(direct.channels[1]).ResetCache(wb.ResetCacheRequest()).emptied
    assert direct.decode(direct.prefill(asked, resume=continuation).continuation) == answer


def test_a_question_about_prepared_media_finds_its_kv_and_has_one_servers_answer(stack):
    image = part("image", picture(400_100, 896, 704))
    body = {"model": "tiny", "messages": [{"role": "user", "content": [image]}]}
    prepared = http.CLIENT.post(stack.router.url + "/v1/prepare", json=body).raise_for_status().json()
    ((uuid,), tokens) = prepared["media_ids"], prepared["usage"]["prompt_tokens"]
    request = chat("What is this?", images=[b"stands in"], temperature=0, max_tokens=8, ignore_eos=True)
    request.chat.messages[0].parts[0].image.CopyFrom(pb.Media(uuid=uuid))
    with Client(stack.router.address) as client:
        answer = client.complete(request)
    assert answer.summary.usage.cached_tokens > tokens - 2 * 128 > 0
    assert not any(leg.media_processed for leg in answer.summary.legs)
    stack.check({"messages": user("What is this?", image), **GREEDY, "max_tokens": 8}, answer.choices[0].token_ids)
