"""The flags that each release takes in its own way reach the prompt."""

from types import SimpleNamespace

import pytest
from vllm.renderers import renderer_from_config

from pdserve_engine.memory import MediaMemory
from pdserve_engine.types import Request
from pdserve_engine.vllm.compat import renderers
from pdserve_engine.vllm.rendering.renderer import VllmRenderer
from tests.simulated.engine import resolve

TEMPLATE = "{{ greeting }} {{ messages[0].content }}"
FLAGS = (
    f"--chat-template={TEMPLATE}",
    "--chat-template-content-format=string",
    '--default-chat-template-kwargs={"greeting": "Ahoy"}',
    "--trust-request-chat-template",
)
CHAT = {"model": "m", "messages": [{"role": "user", "content": "there"}]}


@pytest.fixture(scope="module")
def parts():
    settings = resolve("prefill", *FLAGS)
    config = settings.resolved
    llm = SimpleNamespace(vllm_config=config, model_config=config.model_config, renderer=renderer_from_config(config))
    return llm, settings.args


@pytest.fixture(scope="module")
def renderer(parts):
    return VllmRenderer(*parts, MediaMemory(1 << 20))


@pytest.mark.parametrize(
    ("dialect", "fields", "text"),
    [
        ("chat", CHAT, "Ahoy there"),
        ("chat", CHAT | {"chat_template": "{{ greeting }}!"}, "Ahoy!"),
        ("messages", CHAT | {"max_tokens": 1}, "Ahoy there"),
        ("responses", {"input": "there"}, "Ahoy there"),
    ],
)
async def test_the_template_flags_shape_a_prompt(renderer, parts, dialect, fields, text):
    prompt = await renderer.render(await renderer.read(Request(dialect, fields)), [], lambda: None)
    assert parts[0].renderer.get_tokenizer().decode(prompt.token_ids) == text


async def test_the_template_flags_shape_what_is_tokenized(renderer, parts):
    inspected = await renderer.inspect(await renderer.read(Request("tokenize", CHAT)), [], lambda: None)
    assert parts[0].renderer.get_tokenizer().decode(inspected.token_ids) == "Ahoy there"


async def test_the_cohere_format_reaches_a_cohere_template(renderer, parts, monkeypatch):
    llm, args = parts
    body = (await renderer.read(Request("chat", CHAT))).body
    monkeypatch.setattr(args, "cohere_format", "cmd3")
    monkeypatch.setattr(llm.model_config, "tokenizer_mode", "cohere")
    assert renderers.online_renderer(llm, args).effective_chat_template_kwargs(body)["cohere_format"] == "cmd3"
