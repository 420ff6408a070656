"""Every option that the installed vLLM defines is carried or refused."""

import inspect
import re
from types import SimpleNamespace

import msgspec
import pytest
from vllm.entrypoints.anthropic import protocol as anthropic
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.renderers import online_renderer
from vllm.sampling_params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams

from pdserve.fronts.http import exchange
from pdserve_engine.envelope import pack, unpack
from pdserve_engine.errors import ServeError
from pdserve_engine.types import Job, Plan, Prompt, Request
from pdserve_engine.vllm import denied, failures, sampling
from pdserve_engine.vllm.rendering import parsing
from pdserve_engine.vllm.rendering import renderer as renderer_module
from pdserve_engine.vllm.rendering.dialects import chat, completions, reader, responses

# `vllm serve` does nothing with these either when it generates one answer at a time.
WITHOUT_EFFECT = {"user", "length_penalty", "mm_payload", "return_mm_kwargs"}
SAMPLES = {
    "top_k": 5,
    "logit_bias": {7: 1.5},
    "bad_words": ["a"],
    "stop": ["a"],
    "extra_args": {"mine": [1]},
    "structured_outputs": StructuredOutputsParams(json={"type": "object"}, disable_any_whitespace=True),
    "repetition_detection": RepetitionDetectionParams(3, 1, 2),
}
OPTIONS = {
    field.name: field
    for field in msgspec.structs.fields(SamplingParams)
    if not field.name.startswith("_") and field.name not in sampling.DERIVED
}


def sample(name):
    """A value other than its default, also for an option that a later release adds."""
    kind = str(OPTIONS[name].type)
    if name in SAMPLES:
        return SAMPLES[name]
    if "bool" in kind:
        return not OPTIONS[name].default
    return [3] if "list" in kind else 0.5 if "float" in kind else 3


def through_a_plan(params):
    return unpack(pack(sampling.make_plan(params, engine_keeps_state=False)), Plan)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_sampling_option_reaches_the_engine_or_the_pipeline_or_is_refused(name):
    params = SamplingParams()
    setattr(params, name, sample(name))
    if name in denied.SAMPLING:
        with pytest.raises(ServeError, match=name):
            through_a_plan(params)
        return
    plan = through_a_plan(params)
    ours = {"n": plan.n, "stop": list(plan.stop), "include_stop_str_in_output": plan.include_stop}
    assert ours.get(name, getattr(sampling.for_job(Job(Prompt(plan, [1]))), name)) == sample(name)


@pytest.mark.parametrize(
    "name", ["thinking_token_budget", "repetition_detection", "presence_penalty", "bad_words", "structured_outputs"]
)
def test_an_option_that_looks_at_the_answer_so_far_makes_a_plan_stateful(name):
    assert through_a_plan(SamplingParams(**{name: sample(name)})).stateful
    assert not through_a_plan(SamplingParams(top_k=5, repetition_penalty=1.1, temperature=0.5)).stateful


def test_a_callers_extra_args_stay_beside_the_hand_offs():
    job = Job(Prompt(through_a_plan(SamplingParams(extra_args={"mine": 1})), [1]))
    assert sampling.for_job(job, extra_args={"ours": 2}).extra_args == {"mine": 1, "ours": 2}


@pytest.mark.parametrize(
    ("kind", "ours"),
    [
        (ChatCompletionRequest, (chat, parsing)),
        (CompletionRequest, (completions,)),
        (
            ResponsesRequest,
            (responses, parsing, ResponsesResponse.from_request, ResponsesRequest.is_include_output_logprobs),
        ),
    ],
)
def test_a_requests_field_is_read_by_code_that_we_run_or_is_refused(kind, ours):
    steps = ("to_sampling_params", "extract_structured_outputs", "build_chat_params", "build_tok_params")
    theirs = [getattr(kind, step) for step in steps if hasattr(kind, step)]
    source = "".join(map(inspect.getsource, (*theirs, online_renderer, *ours, reader, renderer_module, exchange)))
    read = re.findall(r'(?:body\.get\("|getattr\(request, "|\b(?:self\._request|self|request|body)\.)(\w+)', source)
    defaults = kind.model_construct()._DEFAULT_SAMPLING_PARAMS
    lost = kind.model_fields.keys() - {*read, *defaults, *denied.FIELDS, *WITHOUT_EFFECT}
    assert lost <= {"store"}  # As in vLLM by default, no response is stored.


@pytest.mark.parametrize("kind", [anthropic.AnthropicMessagesRequest, anthropic.AnthropicCountTokensRequest])
def test_a_messages_field_is_read_by_the_conversion_that_we_run(kind):
    read = re.findall(r"\banthropic_request\.(\w+)", inspect.getsource(AnthropicServingMessages))
    assert kind.model_fields.keys() - {*read, *WITHOUT_EFFECT} <= {"metadata"}


async def test_the_choices_of_a_prompt_share_the_request_that_their_parsers_read(monkeypatch):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}, "defer_loading": True}]
    fields = {"messages": [{"role": "user", "content": "a"}], "tools": tools, "parallel_tool_calls": False}
    chat_reader = chat.ChatReader(None)
    body = (await chat_reader.read(Request("chat", fields))).body
    inputs = {"template_kwargs": {}, "call_id_seed": "", "reasons": False, "reasoning_ended": None}
    parsed = {"dialect": "chat", "request": chat_reader.parser_inputs(body), **inputs}
    plan = msgspec.convert({"n": 3, "max_tokens": 1, "parsing": parsed}, Plan)

    given = []
    renderer = renderer_module.VllmRenderer.__new__(renderer_module.VllmRenderer)
    online = SimpleNamespace(parser=lambda _, tools, **__: given.append(tools))
    vars(renderer).update(
        online=online, readers={"chat": chat_reader}, _tokenizer=None, _model=None, _parser_requests={}
    )
    monkeypatch.setattr(renderer_module, "VllmDetokenizer", lambda *_: None)
    for index in range(plan.n):
        renderer.pipeline(Prompt(plan, [1]), index)
    assert given[0] is given[1] is given[2] and given[0] == body.tools
    (request,) = renderer._parser_requests.values()
    assert (request.tool_choice, request.parallel_tool_calls) == ("auto", False)


async def read_chat(**fields):
    with failures.typed():
        return await chat.ChatReader(None).read(Request("chat", fields))


async def test_a_long_conversation_is_checked_in_slices_and_kept_whole(monkeypatch):
    sizes, real = [], ChatCompletionRequest.model_validate
    monkeypatch.setattr(
        ChatCompletionRequest, "model_validate", lambda it: sizes.append(len(it["messages"])) or real(it)
    )
    body = (await read_chat(messages=[{"role": "user", "content": str(n)} for n in range(300)], seed=1)).body
    assert sizes == [128, 128, 44] and body.seed == 1
    assert [message["content"] for message in body.messages] == list(map(str, range(300)))


@pytest.mark.parametrize(
    ("fields", "named", "param"),
    [
        (
            {"stream_options": {"include_usage": "SECRET"}, "stream": True},
            "stream_options.include_usage: ",
            "stream_options",
        ),
        ({"stop": [1]}, "stop: ", "stop"),
        ({"messages": [{"role": "user", "content": [{"type": "SECRET\n"}]}]}, "must be a name", "messages"),
        ({"structured_outputs": {"choice": [1] * 5000}}, "5,000 of the request's values", ""),
    ],
    ids=["nested", "union", "part_type", "very_many"],
)
async def test_a_value_of_the_wrong_type_is_named_and_not_quoted(fields, named, param):
    with pytest.raises(ServeError, match=named) as caught:
        await read_chat(**{"messages": [{"role": "user", "content": "a"}], **fields})
    assert caught.value.param == param and "SECRET" not in caught.value.message
