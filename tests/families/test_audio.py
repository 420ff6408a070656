"""Audio, byte-fallback tokens and a model's own sampling defaults, on the random Qwen2-Audio."""

import base64

import pytest

from scripts import models
from scripts.processes import SMALL_ENGINE, Fleet, wait_until
from scripts.samples import part, tone, user
from tests.support import http
from tests.support.engines.families import same_answer
from tests.support.engines.real import GREEDY, Stack
from tests.support.rendering.media import saved

BLOCKS = 64


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    model = models.qwen2_audio()
    with Fleet(tmp_path_factory.mktemp("logs")) as fleet:
        single = fleet.single_server(model, *SMALL_ENGINE)
        # With no prefix cache, vLLM's own media hashes would be counters.
        prefill, decode = (
            fleet.worker(r, model, *SMALL_ENGINE, "--no-enable-prefix-caching", f"--num-gpu-blocks-override={BLOCKS}")
            for r in ("prefill", "decode")
        )
        router = fleet.router([prefill], [decode])
        yield Stack(fleet, *(process.wait_ready() for process in (single, prefill, decode, router)))


def test_audio_takes_the_identity_path(stack):
    inline = {"type": "input_audio", "input_audio": {"data": base64.b64encode(tone(220, 2)).decode(), "format": "wav"}}
    parts = [(part("audio", tone(440)),), (part("audio", tone(3000)),), (inline, part("audio", tone(440, rate=44100)))]
    answers = [stack.same_tokens({"messages": user("what is this?", *each), **GREEDY}) for each in parts]
    assert answers[0] != answers[1]
    assert stack.decode.metric("pdserve_identities_total", outcome="used") == 3
    assert stack.decode.metric("pdserve_media_processed_total") == 0
    processed = stack.prefill.metric("pdserve_media_processed_total")
    stack.same_tokens({"messages": user("and these?", *parts[2], *parts[0]), **GREEDY})
    assert stack.prefill.metric("pdserve_media_processed_total") == processed
    stack.wait_until_idle()


def test_audio_through_an_encoder_gives_one_servers_answer(stack):
    encoder = stack.fleet.worker("encode", models.qwen2_audio(), *SMALL_ENGINE).wait_ready()
    flags = (f"--encode={encoder.address}", "--encode-from-pixels=0")
    before = [each.metric("pdserve_media_processed_total") for each in (stack.prefill, stack.decode, encoder)]
    with stack.other_router([stack.prefill], [stack.decode], *flags) as router:
        wait_until(lambda: router.metric("pdserve_workers", role="encode"), 20, "the encoder to join")
        body = {"messages": user("what are these?", part("audio", tone(700)), part("audio", tone(900, 3)))}
        same_answer(stack, body, router)
    after = [each.metric("pdserve_media_processed_total") for each in (stack.prefill, stack.decode, encoder)]
    assert after == [*before[:2], 2]
    encoder.child.kill()


def test_sound_that_vllm_garbles_gets_the_answer_of_the_same_sound_in_a_wav(stack):
    odd, plain = (
        {"messages": user("and this?", part("audio", saved(*kind))), **GREEDY}
        for kind in (("mov", "pcm_s16le"), ("wav", "pcm_s16le"))
    )
    stack.check(plain, http.ask(stack.router, odd)["choices"][0]["token_ids"])


def test_a_recording_past_the_models_window_is_refused(stack):
    response = http.post(stack.router, {"messages": user("hi", part("audio", tone(440, 40)))})
    assert response.status_code == 400 and "hears only the first 30 s" in response.text


def test_more_choices_than_prefill_can_hold_at_once(stack):
    body = {"messages": user("a b " * 1200, part("audio", tone(440))), "n": 5, "seed": 1, "max_tokens": 4}
    assert stack.same_reply(body)["usage"]["prompt_tokens"] * 5 > BLOCKS * 128
    assert not stack.router.metric("pdserve_resumes_total")


@http.either_way
def test_unset_options_take_the_models_own_defaults(stack, mode):
    body = mode({"prompt": "a b c", "seed": 1, "max_tokens": 24, "ignore_eos": True})
    neutral = {"temperature": 1, "top_k": -1, "repetition_penalty": 1}
    assert stack.same_reply(body)["choices"] != stack.same_reply({**body, **neutral})["choices"]


@http.either_way
@pytest.mark.parametrize("text", ["안", "안녕하세요🙂🦀" * 4, "a안b🙂"])
@pytest.mark.parametrize(
    "prompt",
    [{"messages": user("hi"), "logprobs": True, "top_logprobs": 2}, {"prompt": "a 한국어한국어", "logprobs": 1}],
)
def test_runs_of_fallback_bytes_arrive_whole_and_aligned(stack, prompt, text, mode):
    body = {**prompt, "temperature": 0, "max_tokens": 200, "structured_outputs": {"choice": [text]}}
    (choice,) = stack.same_reply(mode(body))["choices"]
    spelled = choice["logprobs"].get("tokens") or [entry["token"] for entry in choice["logprobs"]["content"]]
    assert choice["text"] == text == "".join(spelled[:-1])
    assert len(spelled) == len(choice["token_ids"]) > len(text.encode()) - 3


@http.either_way
def test_random_bytes_read_as_they_do_on_one_server(stack, mode):
    """The first character starts on prefill and ends on decode."""
    lead, trail = 5 + 0xC3, 5 + 0xA9
    body = {"prompt": "a b", "temperature": 0, "max_tokens": 9, "logprobs": 0, "allowed_token_ids": [lead, trail, 300]}
    stack.same_reply(mode({**body, "logit_bias": {str(lead): 6, str(trail): 3}, "repetition_penalty": 2}))


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"chat_template": "a"}, "--trust-request-chat-template"),
        ({"mm_processor_kwargs": {"a": 1}}, "--trust-request-mm-kwargs"),
        ({"media_io_kwargs": {"audio": {"a": 1}}}, "--trust-request-mm-kwargs"),
        ({"thinking_token_budget": 5}, "--reasoning-parser"),
    ],
    ids=str,
)
def test_a_field_that_vllm_keeps_behind_a_flag_needs_it_here_too(stack, options, flag):
    for server in (stack.router, stack.single):
        response = http.post(server, {"messages": user("hi"), "max_tokens": 1, **options})
        assert response.status_code == 400 and flag in response.text
    stack.wait_until_idle()
