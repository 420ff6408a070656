"""The same requests to our Responses and Messages routes and to those of `vllm serve`."""

import base64
import json
import random

import anthropic
import openai
import pytest

from scripts.samples import part, picture
from tests.support import dialects, fuzz, http
from tests.support.dialects import COUNT, MESSAGES, RESPONSES
from tests.support.engines.real import assert_close, salt

TEXT = "Tell me a story."
URL = part("image", picture(21), "image/png")["image_url"]["url"]
EOS = "2"
# A trained model writes <think>, <tool_call> and their ends as one token each. A random one may spell them out.
WHOLE_MARKERS = dict.fromkeys(("49156", "49157", "49158", "49159"), 100)
OSLO = {"city": "Oslo", "warm": False}
# A random model would pad JSON for ever, but a constant has one spelling.
ONLY_OSLO = {"type": "object", "const": OSLO}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def call(name, arguments=OSLO):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def forced(text, **options):
    return {"structured_outputs": {"choice": [text]}, "logit_bias": WHOLE_MARKERS, "max_output_tokens": 200, **options}


RESPONSE = {"model": "tiny", "input": TEXT, "temperature": 0, "max_output_tokens": 10}
FUNCTIONS = [
    {"type": "function", "name": name, "parameters": ONLY_OSLO, "strict": False} for name in ("weather", "time")
]
STRICT = [{**function, "strict": True} for function in FUNCTIONS]
INPUT_IMAGE = {"type": "input_image", "image_url": URL}
EARLIER_ITEMS = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_text", "text": TEXT}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
    {"type": "function_call", "call_id": "c1", "name": "time", "arguments": '{"city": "Lima"}'},
]
SCRIPT = 'print("안녕 🦀")\n\tdone \\ '
RESPONSE_CASES = {
    "greedy": {},
    "seeded": {"temperature": 1, "seed": 7, "top_p": 0.8, "top_k": 40, "min_p": 0.01},
    "penalties": {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.3},
    "one_token": {"max_output_tokens": 1},
    "nothing_said": {"logit_bias": {EOS: 100}},
    "special_tokens": {"logit_bias": {EOS: 100}, "ignore_eos": True, "skip_special_tokens": False},
    "stop_token": {"logit_bias": {"700": 100}, "stop_token_ids": [700], "include_stop_str_in_output": True},
    "stop_string": forced("One, two. Three.", stop=["o. T"]),
    "no_limit": forced("Short.", max_output_tokens=None),
    "truncated": {"input": "word " * 5000, "truncation": "auto"},
    "repeated_fields": {
        "instructions": "Be brief.",
        "metadata": {"a": "b"},
        "user": "u",
        "service_tier": "flex",
        "store": True,
        "max_tool_calls": 2,
        "prompt_cache_key": "k",
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "request_id": "resp_mine",
    },
    "logprobs": forced("Once upon a time.", include=["message.output_text.logprobs"], max_output_tokens=3),
    "top_logprobs": forced("a " * 99, include=["message.output_text.logprobs"], top_logprobs=2, max_output_tokens=40),
    "split_characters": forced("안녕하세요 🙂🦀"),
    "picture": {"input": [{"role": "user", "content": [INPUT_IMAGE, {"type": "input_text", "text": TEXT}]}]},
    "history": {
        "input": [*EARLIER_ITEMS, {"type": "function_call_output", "call_id": "c1", "output": "noon"}],
        "tools": FUNCTIONS,
    },
    "picture_from_a_tool": {
        "input": [
            *EARLIER_ITEMS,
            {"type": "function_call_output", "call_id": "c1", "output": [INPUT_IMAGE | {"detail": "auto"}]},
        ]
    },
    "continued": {"input": [*EARLIER_ITEMS[:2], {**EARLIER_ITEMS[3], "status": "in_progress"}]},
    "json_object": {"text": {"format": {"type": "json_object"}}},
    "json_schema": {
        "text": {"format": {"type": "json_schema", "name": "c", "schema": ONLY_OSLO}},
        "max_output_tokens": 99,
    },
    "reasoning": forced("<think>Let me see.</think>It is 4.", reasoning={"effort": "low"}),
    "reasoning_withheld": forced("<think>Let me see.</think>It is 4.", include_reasoning=False, **THINKING),
    "cut_while_reasoning": THINKING,
    "call": forced(call("weather"), tools=FUNCTIONS),
    "all_kinds": forced(f"<think>Hm.</think>Sure.{call('weather')}{call('time')}", tools=FUNCTIONS, **THINKING),
    "one_call_at_most": forced(call("weather") + call("time"), tools=FUNCTIONS, parallel_tool_calls=False),
    "no_call_allowed": forced(call("weather"), tools=FUNCTIONS, tool_choice="none"),
    "named_call": {"tools": STRICT, "tool_choice": {"type": "function", "name": "time"}, "max_output_tokens": 99},
    "required_call": {"tools": STRICT, "tool_choice": "required", "logit_bias": {EOS: 100}, "max_output_tokens": 99},
    "namespace": forced(
        call("city__time"), tools=[{"type": "namespace", "name": "city", "description": "", "tools": FUNCTIONS}]
    ),
    "custom_tool": forced(call("run", {"input": SCRIPT}), tools=[{"type": "custom", "name": "run"}]),
    "custom_tool_misused": forced(call("run"), tools=[{"type": "custom", "name": "run"}]),
}

MESSAGE = {"model": "tiny", "messages": [{"role": "user", "content": TEXT}], "temperature": 0, "max_tokens": 10}
TOOLS = [{"name": name, "input_schema": ONLY_OSLO, "strict": True} for name in ("weather", "time")]
IMAGE = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(picture(21)).decode()}}
EARLIER_TURNS = [
    *MESSAGE["messages"],
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "s"},
            {"type": "text", "text": "Wait."},
            {"type": "tool_use", "id": "c1", "name": "time", "input": {"city": "Lima"}},
        ],
    },
]


def constant(value, **options):
    return {
        "output_config": {"format": {"type": "json_schema", "schema": {"const": value}}},
        "max_tokens": 99,
        **options,
    }


def after_tool(content):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": content}
    return {"messages": [*EARLIER_TURNS, {"role": "user", "content": [result]}], "tools": TOOLS}


MESSAGE_PROMPTS = {
    "greedy": {},
    "system": {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]},
    "later_system": {"system": "Be brief.", "messages": [*MESSAGE["messages"], {"role": "system", "content": "Now."}]},
    "picture": {"messages": [{"role": "user", "content": [IMAGE, {"type": "text", "text": TEXT}]}]},
    "history": after_tool("noon"),
    "empty_result": after_tool([]),
    "picture_from_a_tool": after_tool([{"type": "text", "text": "Here."}, IMAGE]),
    "thinking_disabled": {"thinking": {"type": "disabled"}},
    "template_kwargs": {"chat_template_kwargs": {"opening": "Once upon"}},
}
MESSAGE_CASES = MESSAGE_PROMPTS | {
    "top_k": {"temperature": 1, "top_k": 1, "top_p": 0.5, "metadata": {"user_id": "u"}},
    "one_token": {"max_tokens": 1},
    "json_schema": constant(OSLO),
    "stop_sequence": constant("One, two. Three.", stop_sequences=["o. T"]),
    "nothing_said": constant("One.", stop_sequences=['"']),
    "thinking": constant("Let me see.</think>It is 4.", **THINKING),
    "thinking_budget": constant("Hm.</think>4", thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=1100)
    | THINKING,
    "effort": {"output_config": {"effort": "high"}, "thinking": {"type": "adaptive"}},
    "named_call": {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "time"}, "max_tokens": 99},
    "any_call": {"tools": TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "max_tokens": 99},
    "no_call_allowed": {"tools": TOOLS, "tool_choice": {"type": "none"}},
}


def same(stack, path, body):
    """Sends both servers the same request, and returns our reply if they agree."""
    body = body if path == COUNT else {"cache_salt": salt(), **body}
    ours, theirs = (dialects.ask(server, path, body) for server in (stack.router, stack.single))
    assert_close(ours, theirs, "reply")
    return ours


@dialects.streamed_or_not
@pytest.mark.parametrize("case", RESPONSE_CASES.values(), ids=RESPONSE_CASES)
def test_a_response_equals_one_servers(stack, case, stream):
    same(stack, RESPONSES, {**RESPONSE, **case, "stream": stream})


@dialects.streamed_or_not
@pytest.mark.parametrize("case", MESSAGE_CASES.values(), ids=MESSAGE_CASES)
def test_a_message_equals_one_servers(stack, case, stream):
    same(stack, MESSAGES, {**MESSAGE, **case, "stream": stream})


@pytest.mark.parametrize("case", MESSAGE_PROMPTS.values(), ids=MESSAGE_PROMPTS)
def test_a_count_equals_one_servers_and_the_usage(stack, case):
    count = same(stack, COUNT, {"model": "tiny", "messages": MESSAGE["messages"], **case})
    usage = dialects.ask(stack.router, MESSAGES, {**MESSAGE, **case})["usage"]
    assert count["input_tokens"] == sum(tokens for name, tokens in usage.items() if name.endswith("input_tokens"))


def test_a_prompt_over_the_context_is_counted(stack):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "word " * 5000}]}
    assert dialects.ask(stack.router, COUNT, body)["input_tokens"] > 5000


@pytest.mark.parametrize(("path", "body"), [(RESPONSES, RESPONSE), (MESSAGES, MESSAGE)])
def test_a_cached_prompt_is_counted_as_on_one_server(stack, path, body):
    prompt = {"instructions" if path == RESPONSES else "system": "Be brief. " * 100, "cache_salt": salt()}
    for _ in range(2):
        same(stack, path, body | prompt)


@pytest.mark.parametrize("case", ["picture", "picture_from_a_tool"])
def test_another_picture_of_the_same_size_gets_its_own_answer(stack, case):
    body = json.dumps({**RESPONSE, **RESPONSE_CASES[case], "cache_salt": salt(), "instructions": "Look. " * 99})
    other = part("image", picture(22), "image/png")["image_url"]["url"]
    first, second = (same(stack, RESPONSES, json.loads(each))["output"] for each in (body, body.replace(URL, other)))
    assert first != second


def test_the_cases_produce_what_they_are_named_for(stack):
    def output(case):
        return dialects.ask(stack.router, RESPONSES, RESPONSE | RESPONSE_CASES[case])["output"]

    def content(case):
        return dialects.ask(stack.router, MESSAGES, MESSAGE | MESSAGE_CASES[case])["content"]

    assert [item["type"] for item in output("all_kinds")] == ["reasoning", "message", "function_call", "function_call"]
    assert [(item["namespace"], item["name"]) for item in output("namespace")] == [("city", "time")]
    assert [item["input"] for item in output("custom_tool")] == [SCRIPT]
    assert [block["type"] for block in content("thinking")] == ["thinking", "text"]
    assert [(block["name"], block["input"]) for block in content("named_call")] == [("time", OSLO)]


def test_openais_client_follows_a_stream_and_sends_its_output_back(stack):
    with openai.OpenAI(base_url=stack.router.url + "/v1", api_key="none", max_retries=0) as client:
        case = dict(RESPONSE_CASES["all_kinds"])
        options = {"model": "tiny", "tools": case.pop("tools"), "temperature": 0}
        with client.responses.stream(input=TEXT, extra_body=case, **options) as stream:
            response = stream.get_final_response()
    assert (response.output_text, json.loads(response.output[2].arguments)) == ("Sure.", OSLO)
    items = [item.model_dump(by_alias=True, exclude_none=True, warnings=False) for item in response.output]
    results = [{"type": "function_call_output", "call_id": item["call_id"], "output": "cold"} for item in items[2:]]
    same(stack, RESPONSES, RESPONSE | options | {"input": [{"role": "user", "content": TEXT}, *items, *results]})


def test_anthropics_client_follows_a_stream_and_sends_its_output_back(stack):
    with anthropic.Anthropic(base_url=stack.router.url, api_key="none", max_retries=0) as client:
        request = {"model": "tiny", "messages": MESSAGE["messages"], **MESSAGE_CASES["named_call"]}
        with client.messages.stream(**request) as stream:
            message = stream.get_final_message()
        (block,) = message.content
        assert (message.stop_reason, block.name, block.input) == ("tool_use", "time", OSLO)
        result = {"type": "tool_result", "tool_use_id": block.id, "content": "noon"}
        turns = [*MESSAGE["messages"], {"role": "assistant", "content": [block]}, {"role": "user", "content": [result]}]
        assert client.messages.count_tokens(model="tiny", messages=turns, tools=TOOLS).input_tokens > 0
        with pytest.raises(anthropic.NotFoundError) as caught:
            client.messages.create(**request | {"model": "other"})
    assert caught.value.body["error"]["type"] == "not_found_error"


CORRUPT = "data:image/png;base64,AAAA"
MISTAKES = [
    (RESPONSES, {"input": None}, "input"),
    (RESPONSES, {"input": "word " * 5000}, "context"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
    (RESPONSES, {"input": [{"role": "user", "content": [{**INPUT_IMAGE, "image_url": CORRUPT}]}]}, "media item 1"),
    (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
    (RESPONSES, {"temperature": -1}, "temperature"),
    (RESPONSES, {"tool_choice": "required"}, "tool_choice"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"prompt": {"id": "p"}}, "prompt"),
    (RESPONSES, {"text": {"format": {"type": "json_object"}}, **forced("a")}, "structured_outputs"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "messages"),
    (MESSAGES, {"temperature": -1}, "temperature"),
    (MESSAGES, {"stop_sequences": [""]}, "stop"),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "budget_tokens"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice"),
    (COUNT, {"messages": 1}, "messages"),
]


def test_a_picture_by_its_file_id_is_refused_under_the_callers_name_for_the_field(stack):
    content = [{"type": "input_image", "file_id": "file-1", "detail": "auto"}]
    body = {**RESPONSE, "input": [{"role": "user", "content": content}]}
    response = http.CLIENT.post(stack.router.url + RESPONSES, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "input")


@pytest.mark.parametrize(("path", "change", "named"), MISTAKES)
def test_a_mistake_is_refused_by_both_and_named(stack, path, change, named):
    body = {**(RESPONSE if path == RESPONSES else MESSAGE), **change}
    ours, theirs = (dialects.post(server, path, body) for server in (stack.router, stack.single))
    assert (ours.status_code, theirs.status_code) == (400, 400)
    assert named in json.dumps(ours.json()["error"])


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (RESPONSES, "previous_response_id", "resp_1"),
        (RESPONSES, "conversation", "conv_1"),
        (RESPONSES, "enable_response_messages", True),
        (RESPONSES, "previous_input_messages", [{"role": "user", "content": "Hi"}]),
        (RESPONSES, "kv_transfer_params", {"do_remote_decode": True}),
        (MESSAGES, "kv_transfer_params", {"do_remote_decode": True}),
        (MESSAGES, "stop_sequences", ["a" * 100_000]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_served_is_refused_by_name(stack, path, name, value):
    response = dialects.post(stack.router, path, {**(RESPONSE if path == RESPONSES else MESSAGE), name: value})
    assert response.status_code == 400 and name in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "seed_body"),
    [
        (RESPONSES, RESPONSE | RESPONSE_CASES["history"] | RESPONSE_CASES["json_schema"]),
        (MESSAGES, MESSAGE | after_tool([{"type": "text", "text": "Here."}]) | MESSAGE_CASES["effort"]),
    ],
    ids=["responses", "messages"],
)
def test_no_body_gets_a_500(stack, path, seed_body):
    rng, limit = random.Random(0), {"max_output_tokens" if path == RESPONSES else "max_tokens": 2}
    bodies = [fuzz.mutated_json(rng, json.loads(json.dumps(seed_body))) | limit for _ in range(120)]
    replies = [(http.CLIENT.post(stack.router.url + path, content=json.dumps(body)), body) for body in bodies]
    assert not [(reply.text, body) for reply, body in replies if reply.status_code not in (200, 400, 404)]
    assert {200, 400} <= {reply.status_code for reply, _ in replies}
