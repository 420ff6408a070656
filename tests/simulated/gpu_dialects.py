"""Each release's own classes read Responses and Messages bodies, and its parsers take the requests that we rebuild."""

from types import SimpleNamespace

import msgspec
import pytest
from vllm.renderers import renderer_from_config

from pdserve.worker.media.files import loaded
from pdserve_engine.envelope import pack, unpack
from pdserve_engine.memory import MediaMemory
from pdserve_engine.requests.outlines import CallForm, ResponseOutline
from pdserve_engine.types import Output, Plan, Prompt, Request
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.rendering.renderer import VllmRenderer
from scripts.samples import part, picture, user, video
from tests.simulated.engine import resolve

USER = {"role": "user", "content": "Hi"}
ANSWER = 'Hm.</think>Sure.<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
THINKING = {"model": "m", "chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def renderer():
    settings = resolve("prefill", "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3")
    config = settings.resolved
    llm = SimpleNamespace(vllm_config=config, model_config=config.model_config, renderer=renderer_from_config(config))
    return VllmRenderer(llm, settings.args, MediaMemory(1 << 30))


async def rendered(renderer, dialect, **fields):
    return await renderer.render(await renderer.read(Request(dialect, fields)), [], lambda: None)


@pytest.mark.parametrize(
    ("dialect", "fields"),
    [
        ("responses", {"input": "Hi", "tools": [{"type": "function", "name": "time", "parameters": {}}]}),
        ("messages", {"messages": [USER], "max_tokens": 99, "tools": [{"name": "time", "input_schema": {}}]}),
    ],
)
async def test_an_answer_is_parsed_from_the_plan_alone(renderer, dialect, fields):
    prompt = await rendered(renderer, dialect, **fields, **THINKING)
    pipeline = renderer.pipeline(Prompt(unpack(pack(prompt.plan), Plan), prompt.token_ids), 0)
    delta = pipeline.feed(Output(renderer._tokenizer.encode(ANSWER, add_special_tokens=False)))
    assert (delta.reasoning, delta.text, delta.tool_calls[0].name) == ("Hm.", "Sure.", "time")


async def test_a_responses_outline_says_how_each_tool_is_called(renderer):
    function = {"type": "function", "name": "time", "parameters": {}}
    tools = [
        {"type": "custom", "name": "run"},
        {"type": "namespace", "name": "n", "description": "", "tools": [function]},
    ]
    expected = {"run": CallForm("custom_tool_call", "run"), "n__time": CallForm("function_call", "time", "n")}
    if releases.installed().tool_search:
        tools.append({"type": "tool_search", "execution": "client"})
        expected["tool_search"] = CallForm("tool_search_call", "tool_search")
    prompt = await rendered(renderer, "responses", input="Hi", tools=tools, max_output_tokens=7)
    outline = msgspec.json.decode(prompt.reply, type=ResponseOutline)
    assert (outline.calls, outline.response["max_output_tokens"]) == (expected, 7)


@pytest.mark.parametrize(("content", "text"), [([], ""), ([{"type": "refusal", "refusal": "No."}], "No.")])
async def test_an_earlier_answer_that_is_empty_or_a_refusal_is_read_as_its_text(renderer, content, text):
    item = {"type": "message", "role": "assistant", "content": content}
    prompt = await rendered(renderer, "responses", input=[USER, item, USER])
    chat = await rendered(renderer, "chat", messages=[USER, {"role": "assistant", "content": text}, USER])
    assert prompt.token_ids == chat.token_ids


async def test_a_count_is_of_the_prompt_that_a_message_would_have(renderer):
    fields = {"model": "m", "messages": [USER], "system": "Be brief.", "thinking": {"type": "disabled"}}
    prompt = await rendered(renderer, "messages", **fields, max_tokens=1)
    count = await renderer.inspect(await renderer.read(Request("count_tokens", fields)), [], lambda: None)
    assert msgspec.json.decode(count.reply)["input_tokens"] == len(prompt.token_ids)


async def test_media_is_processed_once_and_then_goes_as_identities(renderer):
    files, prompts, processed = [loaded("image", picture(1)), loaded("video", video(1))], [], []
    for _ in range(2):
        messages = user("Hi", *(part(file.modality, file.data) for file in files))
        reading = await renderer.read(Request("chat", {"messages": messages}))
        prompts.append(await renderer.render(reading, files, lambda: processed.append(1)))
    assert len(processed) == 2 and prompts[0].token_ids == prompts[1].token_ids
    assert [len(prompt.media.bare) for prompt in prompts] == [0, 2]
