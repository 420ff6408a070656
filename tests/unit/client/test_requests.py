"""`chat`'s keywords, as the worker reads them."""

import json

import pydantic
import pytest

from pdserve.client import Conversation, chat, pb
from pdserve.client.requests import OPTIONS
from pdserve.client.retries import Deadline, Retries
from pdserve.worker.prompts.typed import to_request
from pdserve_engine.errors import Kind, ServeError

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Today's", "parameters": SCHEMA, "strict": True}
TOOL = {"type": "function", "function": WEATHER}
NAMED = {"type": "function", "function": {"name": "weather"}}


class City(pydantic.BaseModel):
    name: str


def called(*ids):
    calls = [{"id": each, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for each in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"max_tokens": 3, "temperature": 0, "seed": None}, {"max_tokens": 3, "temperature": 0}),
        ({"stop": "no", "bad_words": ["a", "b"]}, {"stop": ["no"], "bad_words": ["a", "b"]}),
        ({"logprobs": 0, "logit_bias": {7: -1}}, {"logprobs": True, "top_logprobs": 0, "logit_bias": {"7": -1}}),
        ({"logit_bias": {"7": -1}}, {"logit_bias": {"7": -1}}),
        ({"tools": [TOOL, WEATHER], "tool_choice": "required"}, {"tools": [TOOL, TOOL], "tool_choice": "required"}),
        ({"tool_choice": "weather"}, {"tool_choice": NAMED}),
        ({"tool_choice": NAMED, "parallel_tool_calls": False}, {"tool_choice": NAMED, "parallel_tool_calls": False}),
        ({"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"json_schema": json.dumps(SCHEMA)}, {"structured_outputs": {"json": SCHEMA}}),
        ({"json_schema": {}}, {"structured_outputs": {"json": {}}}),
        ({"json_schema": City}, {"structured_outputs": {"json": City.model_json_schema()}}),
        ({"json_object": True}, {"structured_outputs": {"json_object": True}}),
        ({"regex": "a+", "json_object": False}, {"structured_outputs": {"regex": "a+"}}),
        ({"choices": ("a", "b")}, {"structured_outputs": {"choice": ["a", "b"]}}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_an_option_reaches_the_worker(options, fields):
    assert to_request(chat("Hi", **options)).fields == {"messages": [{"role": "user", "content": "Hi"}], **fields}


@pytest.mark.parametrize("name", ["images", "videos", "audio", "system", "messages", "tool_results", "tools"])
def test_none_counts_as_not_given(name):
    assert chat("Hi", **{name: None}) == chat("Hi")


def test_every_field_of_a_request_has_a_keyword():
    renamed = {"choice": "choices", "tool_name": "tool_choice", "template_kwargs_json": "chat_template_kwargs"}
    prompts_and_groups = {"text", "token_ids", "chat", "body", "messages", "sampling", "output", "constraint"}
    kinds = (pb.GenerateRequest, pb.Chat, pb.SamplingOptions, pb.OutputOptions, pb.Constraint)
    names = {renamed.get(name, name) for kind in kinds for name in kind.DESCRIPTOR.fields_by_name}
    assert names - prompts_and_groups == OPTIONS.keys()
    request = chat("Hi", model="m", priority=-2)
    assert (request.model, request.priority) == ("m", -2)


def test_tool_results_follow_their_calls_in_the_calls_order():
    request = chat("So?", system="S", messages=[called("a", "b")], tool_results={"b": {"°C": 3}, "a": "Rain"})
    assert to_request(request).fields["messages"] == [
        {"role": "system", "content": "S"},
        called("a", "b"),
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        {"role": "tool", "tool_call_id": "b", "content": '{"°C": 3}'},
        {"role": "user", "content": "So?"},
    ]


def test_one_file_needs_no_list_and_may_stand_in_a_message(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"cat")
    content = [{"type": "image_url", "image_url": {"url": path}}, {"type": "text", "text": "Hi"}]
    assert chat("Hi", images=path) == chat("Hi", images=b"cat") == chat(messages=[{"role": "user", "content": content}])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_token": 3}, "no option 'max_token'; did you mean 'max_tokens'"),
        ({"image": None}, "no option 'image'; did you mean 'images'"),
        ({"temperature": "hot"}, "^temperature: "),
        ({"priority": 2**70}, "^priority: "),
        ({"choices": "yes"}, "^choices: give a list"),
        ({"regex": "a", "choices": ["b"]}, "only one of regex and choices"),
        ({"json_schema": {"const": object()}}, "^json_schema: "),
        ({"tools": TOOL}, "^tools: give a list"),
        ({"tools": [len]}, "^tools: a tool must be a dict"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, "^tools: a tool has no field 'input_schema'"),
        ({"tools": [{"type": "web_search"}]}, "^tools: .* not 'web_search'"),
        ({"messages": [{"content": "Hi"}]}, "^messages: a message needs the field 'role'"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "^messages: .* not 'file'"),
        ({"messages": [called("a", "b")], "tool_results": {"a": 1}}, r"^tool_results: .* calls \['a', 'b'\]"),
        ({"images": [3]}, "^images: "),
        ({"videos": "a.mp4"}, r"^videos: .* give Path\('a.mp4'\)"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        chat("Hi", **options)


@pytest.mark.parametrize(("name", "cause"), [("modle", "did you mean 'model'"), ("images", "belongs to one turn")])
def test_a_conversation_refuses_a_wrong_name_at_once(name, cause):
    with pytest.raises(TypeError, match=cause):
        Conversation(None, **{name: "x"})


def test_a_retry_waits_as_long_as_the_server_asks_unless_the_deadline_comes_first():
    full = ServeError(Kind.OVERLOADED, "full", retry_after_seconds=100)
    assert 100 <= Retries(1, Deadline(None)).pause_after(full) <= 125
    with pytest.raises(ServeError, match="full"):
        Retries(1, Deadline(99)).pause_after(full)
