"""The same requests to us and to `vllm serve`."""

import base64
import json

import msgspec
import openai
import pydantic
import pytest
from PIL import Image

from pdserve.client import Client, chat, pb
from pdserve_engine.vllm.compat import releases
from scripts.samples import encoded, part, pattern, picture, user, video
from tests.support import http
from tests.support.bodies import BASE, CITY, PICTURE, TEXT, TOOLS
from tests.support.engines.real import GREEDY, assert_close, peak_growth, salt

SEEDED = {"temperature": 1, "seed": 7}
EOS = 2
CALL = '<tool_call>\n{"name": "%s", "arguments": {"city": "Oslo", "warm": false}}\n</tool_call>'
CALLED = [
    {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
    }
]
# A random model would pad JSON for ever. This favours the tokens ! to ~, then the closing " and }, then EOS.
TERSE = {"logit_bias": dict.fromkeys(range(17, 111), 25) | {18: 50, 109: 50, EOS: 75}, "max_tokens": 200}

OPTIONS = {
    "greedy": {},
    "seed": SEEDED,
    "n": {**SEEDED, "n": 3},
    "top_p": {**SEEDED, "top_p": 0.3},
    "top_k": {**SEEDED, "top_k": 4},
    "min_p": {**SEEDED, "min_p": 0.4},
    "unseeded_top_1": {"temperature": 1, "top_k": 1},
    "presence_penalty": {"presence_penalty": 2, "allowed_token_ids": [500, 501, 502, 503]},
    "frequency_penalty": {"frequency_penalty": 1.5, "allowed_token_ids": [500, 501, 502, 503]},
    "repetition_penalty": {"repetition_penalty": 1.9, "allowed_token_ids": [500, 501, 502, 503]},
    "logit_bias": {"logit_bias": {"700": 9, "701": 9.5}},
    "one_token": {"max_tokens": 1},
    "eos_first": {"logit_bias": {str(EOS): 100}},
    "min_tokens": {"logit_bias": {str(EOS): 100}, "min_tokens": 4},
    "ignore_eos": {"logit_bias": {str(EOS): 100}, "ignore_eos": True, "skip_special_tokens": False},
    "stop_token_ids": {"logit_bias": {"700": 100}, "min_tokens": 2, "stop_token_ids": [700]},
    "bad_words": {"logit_bias": {"260": 100}, "bad_words": [" the the"]},
    "json_object": {"response_format": {"type": "json_object"}},
    "json_schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
    "regex": {"structured_outputs": {"regex": "[a-f]{3}-[0-9]{2}"}},
    "choice": {"structured_outputs": {"choice": ["yes please", "no thanks"]}},
    "grammar": {"structured_outputs": {"grammar": 'root ::= "(" ("x" | "y") ")"'}},
    "split_characters": {"structured_outputs": {"choice": ["안녕하세요 🙂🦀"]}, "max_tokens": 40},
    "structural_tag": {
        "response_format": {"type": "structural_tag", "format": {"type": "const_string", "value": "ok"}}
    },
    "constraint_options": {"structured_outputs": {"json": CITY, "disable_additional_properties": True}},
    "truncate": {"truncate_prompt_tokens": 73},
    "repetition_detection": {
        "logit_bias": {"700": 100},
        "repetition_detection": {"max_pattern_size": 2, "min_count": 4},
    },
    "stream_interval": {"stream_interval": 4},
    "extensions": {"vllm_xargs": {"mine": 1}, "session_id": "s", "watermarking": False, "length_penalty": 2},
    "unknown": {"verbosity": "low", "stream_options": {}},
    "bookkeeping": {"user": "u", "metadata": {"a": "b"}, "top_p": None, "stop": None, "seed": None},
}
PROMPTS = {
    "completion": {"prompt": TEXT},
    "chat": {"messages": user(TEXT)},
    "picture": {"messages": user(TEXT, PICTURE)},
}

any_prompt = pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)


def forced(text, **options):
    return {**BASE, "messages": user(TEXT), "max_tokens": 200, "structured_outputs": {"choice": [text]}, **options}


def with_logprobs(prompt, count):
    return {**prompt, **({"logprobs": True, "top_logprobs": count} if "messages" in prompt else {"logprobs": count})}


@http.either_way
@any_prompt
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(stack, options, prompt, mode):
    stack.same_reply(mode({**BASE, **prompt, **options}))


@http.either_way
@any_prompt
@pytest.mark.parametrize("options", ["greedy", "n", "min_tokens", "split_characters"])
@pytest.mark.parametrize("count", [0, 3])
def test_logprobs(stack, count, options, prompt, mode):
    stack.same_reply(mode({**BASE, **with_logprobs(prompt, count), **OPTIONS[options]}))


@http.either_way
@any_prompt
@pytest.mark.parametrize(
    "options", [{"logprob_token_ids": [700, 500, 9]}, {"return_tokens_as_token_ids": True}], ids=json.dumps
)
def test_other_forms_of_logprobs(stack, options, prompt, mode):
    stack.same_reply(mode({**BASE, **with_logprobs(prompt, 2), **options}))


@any_prompt
def test_a_whole_reply_has_every_field_of_a_single_servers(stack, prompt):
    body = {**BASE, **prompt, "request_id": "mine", "cache_salt": salt(), "return_prompt_text": True}
    reply = stack.same_json(http.route(body), body, but=("created", "system_fingerprint"))
    assert reply["id"].endswith("cmpl-mine") and reply["system_fingerprint"].startswith("vllm-")


@http.either_way
@any_prompt
@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("boundary", [0, 1, 5], ids=["in_prefills_token", "across_the_legs", "on_decode"])
def test_stop_strings(stack, boundary, include, prompt, mode):
    body = {**BASE, **with_logprobs(prompt, 1)}
    pieces = [
        http.ask(stack.single, {**body, "max_tokens": count})["choices"][0]["text"] for count in (max(1, boundary), 10)
    ]
    end = len(pieces[0])
    stop = pieces[1][end - 2 : end + bool(boundary)]
    reply = stack.same_reply(mode({**body, "stop": ["never", stop], "include_stop_str_in_output": include}))
    assert reply["choices"][0]["stop_reason"] == stop


@http.either_way
@pytest.mark.parametrize(
    "options",
    [
        {"prompt": ["One", "Two words"], **SEEDED, "n": 2},
        {"prompt": [11, 12, 13]},
        {"prompt": [[11, 12], [13]]},
        {"prompt": TEXT, "max_tokens": None},
        {"prompt": TEXT, "echo": True},
        {"prompt": [500, 600, 700], "echo": True},
        {"prompt": "Café 안녕", "echo": True, "logprobs": 2},
        {"prompt": [5] * 4090},
        {"prompt": [*range(5, 5000)], "truncate_prompt_tokens": -1},
        {"prompt": TEXT, "truncate_prompt_tokens": 2, "truncation_side": "left"},
        {"prompt": TEXT, "echo": True, "return_token_ids": True},
        {"messages": user(TEXT), "truncate_prompt_tokens": 5},
        {"messages": [turn for number in range(300) for turn in user(str(number))]},
        {"messages": [*user(TEXT), *CALLED, {"role": "tool", "tool_call_id": "c1", "content": []}]},
        {"messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}, *user(TEXT)]},
        {"messages": user(TEXT, {"image_url": PICTURE["image_url"]["url"]})},
        {"messages": user(TEXT), "max_tokens": 3, "max_completion_tokens": 6},
        {"messages": user(TEXT), "chat_template_kwargs": {"opening": "Once upon"}},
        {"messages": [{"role": "system", "content": "Be brief."}, *user(TEXT, PICTURE, part("video", video(2)))]},
    ],
    ids=lambda options: json.dumps(options)[:70],
)
def test_prompt_forms(stack, options, mode):
    stack.same_reply(mode({**BASE, **options}))


@http.either_way
def test_an_echo_with_no_answer_counts_no_token(stack, mode):
    """Before 0.36, vLLM counts the one token that it samples and leaves out."""
    body = mode({**BASE, "prompt": TEXT, "echo": True, "logprobs": 1, "max_tokens": 0})
    ours, theirs = (http.ask(server, body) for server in (stack.router, stack.single))
    assert_close(ours["choices"], theirs["choices"], "choices")
    assert (ours["usage"]["completion_tokens"], ours["usage"]["total_tokens"]) == (0, theirs["usage"]["prompt_tokens"])
    assert not http.ask(stack.router, {**body, "return_token_ids": True})["choices"][0]["token_ids"]


def test_every_choice_echoes_the_prompts_logprobs(stack):
    """`vllm serve` fails on the streamed form."""
    body = {**BASE, "prompt": TEXT, "echo": True, "logprobs": 1, **SEEDED, "n": 2}
    whole, streamed = stack.same_reply(body), http.ask(stack.router, http.streamed(body))
    assert [c["logprobs"]["tokens"] for c in streamed["choices"]] == [c["logprobs"]["tokens"] for c in whole["choices"]]


def test_chat_echo_repeats_the_message_that_is_continued(stack):
    messages = [*user(TEXT), {"role": "assistant", "content": "Once upon"}]
    body = {**BASE, "messages": messages, "echo": True}
    reply = stack.same_reply({**body, "continue_final_message": True, "add_generation_prompt": False})
    assert reply["choices"][0]["text"].startswith("Once upon")


@any_prompt
def test_prompt_logprobs(stack, prompt):
    reply = stack.same_reply({**BASE, **prompt, "prompt_logprobs": 2})
    assert len(reply["choices"][0]["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("length", [128, 129, 130, 2000])
def test_a_prompt_is_scored_in_slices(stack, length):
    """In one piece, 2,000 tokens take the engine over 1 GiB. Later releases have larger slices of their own."""
    growths = [peak_growth(process) for process in stack.prefill.family()]
    stack.same_reply({**BASE, "prompt": list(range(300, 300 + length)), "prompt_logprobs": 0, "max_tokens": 2})
    assert max(growth() for growth in growths) < (500 if releases.installed().first_runner else 800)


def test_cached_tokens_are_prefills_own_hits_under_the_same_salt(stack):
    body = {**BASE, "prompt": list(range(300, 600)), "cache_salt": salt()}
    for server in (stack.router, stack.single):
        replies = [http.ask(server, each) for each in (body, body, {**body, "cache_salt": salt()})]
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 256, 0]


@http.either_way
@pytest.mark.parametrize(
    ("options", "names", "finish"),
    [
        (forced(CALL % "weather"), ["weather"], "tool_calls"),
        (forced("Sure." + CALL % "weather" + CALL % "time", tool_choice="auto"), ["weather", "time"], "tool_calls"),
        (forced("No call."), [], "stop"),
        (forced(CALL % "weather", tool_choice="none"), [], "stop"),
        (forced(CALL % "weather" + CALL % "time", parallel_tool_calls=False), ["weather"], "tool_calls"),
    ],
    ids=["auto", "two", "unused", "none", "one_at_most"],
)
def test_tool_calls(stack, options, names, finish, mode):
    (choice,) = stack.same_reply(mode({**options, "tools": TOOLS}))["choices"]
    assert ([call["name"] for call in choice["calls"].values()], choice["finish"]) == (names, finish)
    assert len({call["id"] for call in choice["calls"].values()} - {""}) == len(names)


@http.either_way
@pytest.mark.parametrize("media", [(), (PICTURE,)], ids=["text", "picture"])
@pytest.mark.parametrize(
    ("choice", "finish"), [("required", "tool_calls"), ({"type": "function", "function": {"name": "time"}}, "stop")]
)
def test_forced_tool_calls(stack, choice, finish, media, mode):
    tools = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    body = {**BASE, **TERSE, "messages": user(TEXT, *media), "tools": tools, "tool_choice": choice}
    (answer,) = stack.same_reply(mode(body))["choices"]
    assert answer["finish"] == finish
    assert json.loads(answer["calls"][0]["arguments"]).keys() == {"city", "warm"}


def test_earlier_tool_calls_reach_the_template(stack):
    call = {"id": "c1", "type": "function", "function": {"name": "time", "arguments": '{"city": "Lima"}'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "c1", "content": "noon"})
    stack.same_reply({**BASE, "messages": [*user(TEXT), *turns], "tools": TOOLS})


@http.either_way
@pytest.mark.parametrize("include", [True, False])
def test_reasoning(stack, include, mode):
    body = forced("<think>Let me see.</think>It is 4.", chat_template_kwargs={"enable_thinking": True})
    (choice,) = stack.same_reply(mode({**body, "include_reasoning": include, "return_token_ids": False}))["choices"]
    assert (choice["reasoning"], choice["text"]) == ("Let me see." if include else "", "It is 4.")


@http.either_way
def test_a_thinking_budget_ends_the_reasoning(stack, mode):
    body = {**BASE, "messages": user(TEXT), "max_tokens": 20}
    body["chat_template_kwargs"] = {"enable_thinking": True, "opening": "<think>"}
    limited, free = (stack.same_reply(mode({**body, "thinking_token_budget": n}))["choices"][0] for n in (3, -1))
    assert limited["token_ids"][:2] == free["token_ids"][:2] and limited["token_ids"] != free["token_ids"]


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template_kwargs": {"enable_thinking": True, "opening": "<think>"}, "thinking_token_budget": 5},
        OPTIONS["repetition_detection"],
    ],
    ids=["thinking_budget", "repetition_detection"],
)
def test_an_option_that_counts_the_answers_tokens_counts_those_from_before_a_resume(stack, direct, options):
    body = {**BASE, "messages": user(TEXT), "return_token_ids": True, **options}
    expected = http.ask(stack.single, body)["choices"][0]["token_ids"]
    request = pb.GenerateRequest(body={"dialect": "chat", "json": json.dumps(body).encode()})
    continuation = direct.prefill(request).continuation
    assert direct.decode(continuation) == expected
    continuation.choices[0].token_ids[:] = expected[:2]
    assert direct.decode(direct.prefill(request, resume=continuation).continuation) == expected


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"chat_template": "{{ documents[0].text }}", "documents": [{"text": "Oslo is cold."}]}, "Oslo is cold."),
        ({"tools": [{**TOOLS[0], "defer_loading": True}]}, '"defer_loading": true'),
    ],
    ids=["documents", "defer_loading"],
)
def test_what_only_the_template_reads_reaches_it(stack, options, shown):
    body = {**BASE, "messages": user(TEXT), "return_prompt_text": True, **options}
    stack.same_reply(body)
    assert shown in http.post(stack.router, body).json()["prompt_text"]


def test_one_file_under_other_settings_shares_no_cache(stack):
    image = pattern(5, 512, 512).convert("RGBA")
    image.putalpha(128)
    still = {**BASE, "messages": user(TEXT, part("image", encoded(image))), "cache_salt": salt()}
    bodies = [
        still,
        {**still, "mm_processor_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 16384}}},
        {**still, "media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
    ]
    replies = [stack.same_reply(body) for body in bodies]
    assert len({str(reply["choices"][0]["token_ids"]) for reply in replies}) == len(bodies)
    assert not any(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)


def test_a_callers_uuid_does_not_stand_for_a_picture(stack):
    body = {**GREEDY, "cache_salt": salt()}
    for seed in (31, 32):
        image = part("image", picture(seed, 512, 512))
        (choice,) = http.ask(stack.router, {**body, "messages": user(TEXT, {**image, "uuid": "same"})})["choices"]
        stack.check({**body, "messages": user(TEXT, image)}, choice["token_ids"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "Café 안녕", "return_token_strs": True}),
        ("/tokenize", {"prompt": TEXT * 2000, "add_special_tokens": False}),
        ("/tokenize", {"messages": user(TEXT, PICTURE), "tools": TOOLS, "add_generation_prompt": False}),
        ("/detokenize", {"tokens": [1, 500, 600, 700]}),
        ("/v1/chat/completions/render", {**BASE, "messages": user(TEXT), "request_id": "a", "stop": ["x"]}),
    ],
    ids=["text", "over_the_context", "chat", "detokenize", "render"],
)
def test_routes_that_generate_nothing(stack, path, body):
    stack.same_json(path, {"model": "tiny", **body})


def test_a_rendered_picture_has_a_single_servers_tensors(stack):
    body = {**BASE, "messages": user(TEXT, PICTURE), "request_id": "a"}
    path = "/v1/chat/completions/render"
    ours = stack.same_json(path, body, but=("features",))["features"]
    theirs = http.CLIENT.post(stack.single.url + path, json=body).json()["features"]
    for features in (ours, theirs):  # Each process packs an item's tensors in an order of its own.
        packed = map(base64.b64decode, features["kwargs_data"]["image"])
        features |= {"mm_hashes": None, "kwargs_data": list(map(msgspec.msgpack.decode, packed))}
    assert ours["kwargs_data"] and ours == theirs


@pytest.mark.parametrize("prompt", [PROMPTS["completion"], PROMPTS["chat"]], ids=["completion", "chat"])
def test_sagemakers_routes(stack, prompt):
    stack.same_json("/invocations", {**BASE, **prompt}, but=("id", "created", "system_fingerprint"))
    for server in (stack.router, stack.single):
        assert [http.CLIENT.request(method, server.url + "/ping").status_code for method in ("GET", "POST")] == [
            200
        ] * 2


def test_the_version_is_vllms(stack):
    ours, theirs = (http.CLIENT.get(server.url + "/version").json() for server in (stack.router, stack.single))
    assert ours["version"] == theirs["version"]


def test_grpc_tokenizes_as_it_generates(stack):
    request = chat(TEXT, images=[picture(21)], max_tokens=1)
    with Client(stack.router.address) as client:
        assert client.tokenize(request) == list(client.complete(request).prompt.token_ids)
        assert len(client.tokenize(chat(TEXT * 2000))) > 4096
        assert client.detokenize(client.tokenize(TEXT * 2000)) == TEXT * 2000


def test_what_the_first_release_took_and_vllm_refuses_is_still_taken(stack):
    calls = {"role": "assistant", "name": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    image = {"type": "image_url", "image_url": PICTURE["image_url"]["url"]}
    lax = {"messages": [calls, *user(TEXT, image)], "tools": [], "stop": "", "min_tokens": None}
    lax["response_format"] = {"type": "json_schema", "json_schema": {"schema": CITY}}
    strict = {"messages": [*CALLED, *user(TEXT, PICTURE)], **OPTIONS["json_schema"]}
    assert http.ask(stack.router, BASE | lax)["choices"] == http.ask(stack.single, BASE | strict)["choices"]


def _rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(pattern(1), "JPEG", exif=exif)


def _transparent():
    image = pattern(2).convert("RGBA")
    image.putalpha(pattern(3).convert("L"))
    return encoded(image)


@pytest.mark.parametrize(
    ("data", "mime"),
    [
        (_rotated(), "image/jpeg"),
        (encoded(pattern(1).convert("CMYK"), "JPEG"), "IMAGE/JPEG"),
        (encoded(pattern(1).convert("P"), transparency=3), "image/png"),
        (_transparent(), "image/jpeg"),
        (encoded(pattern(1), "WEBP"), "text/plain"),
        (encoded(pattern(1), "GIF", save_all=True, append_images=[pattern(2)]), "image/gif"),
    ],
    ids=["exif", "cmyk", "paletted", "transparent", "webp", "gif"],
)
def test_pictures_as_people_send_them(stack, data, mime):
    stack.same_reply({**BASE, "messages": user(TEXT, part("image", data, mime))})


def test_a_video_given_as_a_list_of_frames(stack):
    frames = ",".join(base64.b64encode(encoded(pattern(n, 64, 64), "JPEG")).decode() for n in range(4))
    stack.same_reply({**BASE, "messages": user(TEXT, part("video", f"data:video/jpeg;base64,{frames}"))})


def test_thirty_megabytes_of_inline_media_cross_every_hop(stack):
    padded = picture(22) + bytes(30_000_000)
    body = {"messages": user(TEXT, part("image", padded)), "cache_salt": salt("builder-raises"), **GREEDY}
    (choice,) = http.ask(stack.router, body)["choices"]
    stack.check({**body, "messages": user(TEXT, part("image", picture(22)))}, choice["token_ids"])


def test_hundreds_of_bad_words_are_taken_and_the_last_is_kept_out(stack):
    words = [letter + ending for letter in "bcdfghjklmnprstvw" for ending in (*"aeiou", "an", "en", "in", "on")]
    (the,) = http.post(stack.router, {**BASE, "prompt": "the", "return_token_ids": True}).json()["choices"][0][
        "prompt_token_ids"
    ]
    body = {**BASE, "prompt": TEXT, "logit_bias": {str(the): 100}, "return_token_ids": True}
    assert the in http.ask(stack.router, {**body, "bad_words": words})["choices"][0]["token_ids"]
    assert the not in http.ask(stack.router, {**body, "bad_words": [*words, "the"]})["choices"][0]["token_ids"]


def test_grpc_gives_what_http_gives(stack):
    request = chat(TEXT, images=[picture(21)], n=2, max_tokens=10, **SEEDED)
    request.output.logprobs = 2
    with Client(stack.router.address) as client:
        answer = client.complete(request)
    theirs = http.ask(stack.single, {**BASE, **with_logprobs(PROMPTS["picture"], 2), **OPTIONS["n"], "n": 2})
    assert [choice.text for choice in answer.choices] == [choice["text"] for choice in theirs["choices"]]
    assert {choice.finish_reason for choice in answer.choices} == {pb.FINISH_REASON_LENGTH}
    assert [entry.rank for entry in answer.choices[1].logprobs[4].top] == [1, 2]
    assert answer.summary.usage.completion_tokens == theirs["usage"]["completion_tokens"]


class Weather(pydantic.BaseModel):
    warm: bool


def test_the_official_client(stack):
    client = openai.OpenAI(base_url=f"{stack.router.url}/v1", api_key="unused", max_retries=0)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    asked = {**BASE, "messages": user(TEXT, PICTURE), "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        assert stream.current_completion_snapshot.usage.total_tokens == whole.usage.total_tokens
    assert text == whole.choices[0].message.content

    asked = {**BASE, **TERSE, "messages": user(TEXT)}
    assert isinstance(
        client.chat.completions.parse(**asked, response_format=Weather).choices[0].message.parsed, Weather
    )
    tools = [openai.pydantic_function_tool(Weather)]
    with client.chat.completions.stream(**asked, tools=tools, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Weather)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    assert client.chat.completions.create(**BASE, messages=[*user(TEXT), message, result]).choices[0].message.content

    pieces = client.completions.create(**BASE, prompt=TEXT, stream=True)
    assert "".join(p.choices[0].text for p in pieces) == client.completions.create(**BASE, prompt=TEXT).choices[0].text
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt=TEXT)
    with pytest.raises(openai.BadRequestError):
        client.completions.create(**BASE, prompt=TEXT, logprobs=99, stream=True)
