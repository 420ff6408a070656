"""A prompt's beginning is computed while the rest of its media is on its way."""

import threading
from concurrent.futures import ThreadPoolExecutor

from scripts.processes import wait_until
from scripts.reference import Expected
from scripts.samples import interleaved, part, picture, video
from tests.support import http
from tests.support.engines.families import SHORT, same_answer
from tests.support.engines.real import salt

EARLY, TEXT = "pdserve_early_tokens_total", "Look at it. " * 300


def test_the_text_and_the_first_picture_do_not_wait_for_a_slow_download(stack):
    same_answer(stack, {"messages": interleaved(part("image", picture(9100)), "Hello.")})
    released, before = threading.Event(), stack.prefill.metric(EARLY)
    with http.file_server(lambda *_: released.wait(60) and picture(9102)) as (url, _), ThreadPoolExecutor() as threads:
        body = {"messages": interleaved(TEXT, part("image", picture(9101)), "And:", part("image", url), "Well?")}
        answer = threads.submit(stack.same_reply, Expected.body({**body, **SHORT}))
        try:
            wait_until(lambda: stack.prefill.metric(EARLY) > before + 1200, 30, "the beginning to be computed")
        finally:
            released.set()
        assert answer.result()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_the_text_does_not_wait_for_a_video_to_be_processed(stack):
    same_answer(stack, {"messages": interleaved(part("video", video(9103)), "Hello.")})
    before, slow = stack.prefill.metric(EARLY), part("video", video(9104, 8, 1920, 1088))
    smaller = {"mm_processor_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 400_000}}}
    same_answer(stack, {"messages": interleaved(part("video", video(9105)), "Hello."), **smaller})
    same_answer(stack, {"messages": interleaved(TEXT, slow, "Well?"), **smaller})
    assert stack.prefill.metric(EARLY) > before + 1024


def test_a_prompt_that_follows_its_running_beginning_computes_nothing_twice(stack):
    same_answer(stack, {"messages": interleaved(part("image", picture(9107)), "Hello.")})
    names = (EARLY, "vllm:prefix_cache_queries_total", "vllm:prefix_cache_hits_total")
    before = [stack.prefill.metric(name) for name in names]
    pages = [part("image", picture(9108 + n, 800, 736)) for n in range(6)]
    usage = stack.same_reply(Expected.body({"messages": interleaved(*pages, "Well?"), **SHORT}))["usage"]
    stack.wait_until_idle()
    early, asked, hit = (stack.prefill.metric(name) - count for name, count in zip(names, before, strict=True))
    assert early >= 1024 and usage["prompt_tokens_details"]["cached_tokens"] == 0
    # Each of up to three starts leaves a block that is not full.
    assert usage["prompt_tokens"] <= asked - hit <= usage["prompt_tokens"] + 3 * 128


def test_a_download_that_fails_after_the_start_is_the_callers_error_and_leaves_nothing(stack):
    def fail_late(*_):
        wait_until(lambda: stack.prefill.metric(EARLY) > before, 30, "the beginning to be computed")
        return 404

    same_answer(stack, {"messages": interleaved(part("image", picture(9106)), "Hello.")})
    before = stack.prefill.metric(EARLY)
    with http.file_server(fail_late) as (url, _):
        reply = http.post(stack.router, {"messages": interleaved(TEXT, part("image", url)), "cache_salt": salt()})
    assert reply.status_code == 400 and "404" in reply.text
