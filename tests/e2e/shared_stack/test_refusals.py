"""Callers' mistakes on real engines: each gets a quick error that names its cause."""

import re

import pytest
from PIL import Image

from pdserve.client import Client, Kind, ServeError, chat
from scripts.samples import encoded, part, picture, user
from tests.support import http
from tests.support.bodies import BASE, PICTURE, TEXT, TOOLS


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"use_beam_search": True}, "use_beam_search"),
        ({"kv_transfer_params": {"do_remote_prefill": True}}, "kv_transfer_params"),
        ({"vllm_xargs": {"pdserve_answered": [1]}}, "vllm_xargs"),
        ({"messages": user(TEXT, {"type": "image_embeds", "image_embeds": "AAAA"})}, "messages"),
        ({"messages": user(TEXT, {"type": "image_url", "image_url": None, "uuid": "a"})}, "messages"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 50}, "top_logprobs"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"temperature": "warm"}, "temperature"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
    ids=str,
)
def test_a_refusal_names_the_callers_field(stack, options, param):
    response = http.post(stack.router, {**BASE, "messages": user(TEXT), **options})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text


@pytest.mark.parametrize("options", [{"truncate_prompt_tokens": 4}, {"chat_template": "Hello"}], ids=str)
def test_a_picture_that_the_prompt_leaves_out_is_the_callers_mistake(stack, options):
    response = http.post(stack.router, {**BASE, "messages": user(TEXT, PICTURE), **options})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages"), response.text


@pytest.mark.parametrize("token_id", [2**32, 2**70])
def test_a_token_id_that_would_overflow_the_tokenizer_is_refused(stack, token_id):
    response = http.post(stack.router, {**BASE, "prompt": [5, token_id]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt"), response.text


MISTAKES = {
    "too_long": ({"prompt": [5] * 5000}, "maximum context length"),
    "too_long_with_media": ({"messages": user(TEXT, part("image", picture(1, 2304, 2304)))}, "[45][0-9]{3} tokens"),
    "truncated_picture": ({"messages": user(TEXT, PICTURE), "truncate_prompt_tokens": 40}, "truncate_prompt_tokens"),
    "one_of_a_batch": ({"prompt": [[5], [5] * 5000]}, "maximum context length"),
    "out_of_vocabulary": ({"prompt": [900_000]}, "vocabulary"),
    "empty": ({"prompt": ""}, "empty"),
    "bad_schema": ({"prompt": TEXT, "structured_outputs": {"json": {"type": "nope"}}}, "(?i)schema|grammar|type"),
    "bad_regex": ({"prompt": TEXT, "structured_outputs": {"regex": "(["}}, "(?i)regex"),
    "too_many_logprobs": ({"prompt": TEXT, "logprobs": 50}, "logprobs"),
    "temperature": ({"prompt": TEXT, "temperature": -1}, "temperature"),
    "greedy_choices": ({"prompt": TEXT, "n": 2}, "n must be 1"),
    "min_over_max": ({"prompt": TEXT, "min_tokens": 11}, "min_tokens"),
    "logit_bias": ({"prompt": TEXT, "logit_bias": {"900000": 1}}, "logit_bias"),
    "corrupt_picture": ({"messages": user(TEXT, part("image", picture(1)[:90]))}, "media item 1 .image.*corrupt"),
    "corrupt_video": ({"messages": user(TEXT, PICTURE, part("video", b"nope"))}, "media item 2 .video.*corrupt"),
    "no_such_modality": ({"messages": user(TEXT, part("audio", b"RIFF"))}, "audio"),
    "unknown_tool": (
        {"messages": user(TEXT), "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
        "tool_choice",
    ),
    "unknown_model": ({"prompt": TEXT, "model": "other"}, "does not exist"),
}


@http.either_way
@pytest.mark.parametrize(("options", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_get_a_single_servers_status_and_are_not_retried(stack, options, cause, mode):
    resumes = stack.router.metric("pdserve_resumes_total")
    ours, theirs = http.post(stack.router, mode({**BASE, **options})), http.post(stack.single, {**BASE, **options})
    assert ours.status_code == theirs.status_code == (404 if "model" in options else 400), (ours.text, theirs.text)
    error = ours.json()["error"]
    assert (error["type"], error["code"]) == (
        theirs.json()["error"]["type"].replace("Bad Request", "BadRequestError"),
        ours.status_code,
    )
    assert re.search(cause, error["message"]), error
    assert stack.router.metric("pdserve_resumes_total") == resumes


@pytest.mark.parametrize(
    ("image", "cause"),
    [(encoded(Image.new("1", (17000, 16000))), "pixel count is 272,000,000; the limit"), (b"", "empty")],
    ids=["pixels", "empty"],
)
def test_grpc_callers_get_typed_mistakes_too(stack, image, cause):
    with Client(stack.router.address) as client, pytest.raises(ServeError, match=cause) as caught:
        client.complete(chat(TEXT, images=[image]))
    assert caught.value.kind is Kind.INVALID_REQUEST


def test_bad_words_that_would_overflow_a_gpus_sampler_are_refused(stack):
    response = http.post(stack.router, {**BASE, "prompt": TEXT, "bad_words": [f"{n} " * 400 for n in range(3)]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "bad_words")


def test_a_templates_complaint_goes_to_the_caller_and_not_to_the_log(stack):
    response = http.post(stack.router, {**BASE, "messages": user(TEXT), "chat_template_kwargs": {"refuse": "SECRET"}})
    assert response.status_code == 400 and "SECRET" in response.text
    assert not [line for line in stack.prefill.child.tail() if "SECRET" in line]
