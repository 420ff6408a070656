"""Templates that leave things out, and text that spells a media placeholder, on vLLM's real renderer."""

import functools
import json

import pytest

from pdserve_engine.errors import ServeError
from scripts import models
from scripts.samples import part, picture, tone, video
from tests.support.bodies import TOOLS
from tests.support.rendering.prompts import (
    TOOL_FLAGS,
    Prompts,
    worker_environment,  # noqa: F401
)

PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
PICTURE = part("image", picture(1, 64, 64))


def turn(role, *content, **more):
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return {"role": role, "content": parts, **more}


def calling(*content, arguments="{}"):
    call = {"id": "c1", "type": "function", "function": {"name": "time", "arguments": arguments}}
    return turn("assistant", *content, tool_calls=[call])


@functools.cache
def prompts_with(template=None):
    return Prompts(models.qwen3_vl(), *TOOL_FLAGS, template=template)


# Each branch of this template drops something, as published templates do.
CARELESS = (
    "{% for m in messages %}"
    "{% if m.role == 'system' %}{% if loop.first %}S:{{ m.content[0].text }}|{% endif %}"
    "{% elif m.tool_calls %}{% for c in m.tool_calls %}C:{{ c.function.name }}|{% endfor %}"
    "{% elif m.role == 'tool' and m.content is string %}T:{{ m.content }}|"
    "{% elif m.role != 'function' %}{{ m.role[0] | upper }}:"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}|{% endif %}{% endfor %}"
)
NO_SYSTEM = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}|{% endfor %}"
KNOWS_REFERENCES = (
    "{% for m in messages %}{% for p in m.content %}{{ p.text }}"
    "{% for t in tools if p.type == 'tool_reference' and t.function.name == p.name %}<{{ p.name }}>{% endfor %}"
    "{% endfor %}{% endfor %}:{{ tools | length }}{{ tools[0].function.name }}{{ tools[1].function.name }}"
)
REFERENCE = turn("tool", {"type": "tool_reference", "name": "weather"}, tool_call_id="c1")


@pytest.mark.parametrize(
    ("template", "messages", "prompt"),
    [
        (CARELESS, [turn("system", "a"), turn("user", "b", "c")], "S:a|U:bc|"),
        (CARELESS, [turn("system", "a", "b"), turn("user", "c")], "S:a\nb|U:c|"),
        (CARELESS, [turn("system", "a"), turn("user", "b", "c"), turn("system", "d")], "S:a\n\nd|U:bc|"),
        (CARELESS, [turn("user", "a"), calling("b"), turn("tool", "c", tool_call_id="c1")], "U:a|A:b|C:time|T:c|"),
        (CARELESS, [turn("user", "a"), calling(), REFERENCE], "U:a|C:time|T:weather|"),
        (NO_SYSTEM, [turn("system", "a"), turn("user", "b")], "a\n\nb|"),
    ],
    ids=["nothing", "second_part", "later_system", "text_beside_a_call", "reference", "no_system_role"],
)
async def test_what_a_template_would_drop_is_given_in_a_form_that_it_keeps(template, messages, prompt):
    for dialect in ("chat", "tokenize"):
        assert await prompts_with(template).text(dialect, messages=messages) == prompt


async def test_a_template_that_knows_references_gets_them():
    prompt = await prompts_with(KNOWS_REFERENCES).text("chat", messages=[turn("user", "a"), REFERENCE], tools=TOOLS)
    assert prompt.startswith("a<weather>")


@pytest.mark.parametrize(
    ("template", "body", "name"),
    [
        (CARELESS, {"messages": [turn("user", "a"), {"role": "function", "name": "f", "content": "b"}]}, "'function'"),
        (NO_SYSTEM, {"messages": [turn("user", "a"), turn("tool", "b", tool_call_id="c1")]}, "role 'tool'"),
        (NO_SYSTEM, {"messages": [turn("user", "a"), calling(), turn("user", "b")]}, "tool_calls"),
        (CARELESS, {"tools": TOOLS}, "leaves out tools"),
        (CARELESS, {"documents": [{"title": "a", "text": "b"}]}, "leaves out documents"),
        (CARELESS, {"messages": [turn("user", PLACEHOLDER, PICTURE)]}, "media item has no place"),
    ],
    ids=["function_role", "tool_role", "calls", "tools", "documents", "picture"],
)
async def test_what_a_template_has_no_place_for_is_refused_by_name(template, body, name):
    for _ in range(2):
        with pytest.raises(ServeError, match=name):
            await prompts_with(template).render("chat", **{"messages": [turn("user", "a")]} | body)


async def test_tools_that_may_not_be_called_need_no_place():
    prompt = await prompts_with(CARELESS).text("chat", messages=[turn("user", "a")], tools=TOOLS, tool_choice="none")
    assert prompt == "U:a|"


async def test_a_conversation_of_a_known_shape_is_rendered_once(monkeypatch):
    prompts, renders = prompts_with(), []
    await prompts.render("chat", messages=[turn("user", "a"), turn("assistant", "b")] * 2 + [turn("user", "c")])
    renderer = prompts.renderer.online.renderer
    render = renderer.render_messages_async
    monkeypatch.setattr(renderer, "render_messages_async", lambda *given: renders.append(1) or render(*given))
    await prompts.render("chat", messages=[turn("user", "d"), turn("assistant", "e")] * 9 + [turn("user", "f")])
    assert len(renders) == 1


def typed_in(words):
    """Bodies that have these words somewhere before the last turn."""
    tool = {"type": "function", "function": {"name": "f", "description": words, "parameters": {words: 1}}}
    escaped = json.dumps({"a": words}).replace("<", "\\u003c")
    return {
        "system": {"messages": [turn("system", words)]},
        "earlier_turn": {"messages": [{"role": "user", "content": f"a {words} b \ufdd0"}, turn("assistant", words)]},
        "tool_result": {"messages": [turn("user", "a"), calling(), turn("tool", words, tool_call_id="c1")]},
        "arguments": {"messages": [turn("user", "a"), calling(arguments=escaped)]},
        "tool_definition": {"messages": [], "tools": [tool]},
    }


async def check_typed_text_stays_text(prompts, words, place, *items):
    """The prompt has to be that of a harmless word, with the typed text in that word's places."""
    made = []
    for each in (words, "WORD"):
        body = typed_in(each)[place]
        body["messages"].append(turn("user", each, *items, "Well?"))
        made.append(await prompts.render("chat", **body))
    typed, plain = made
    decode, special = prompts.tokenizer.decode, set(prompts.tokenizer.get_added_vocab().values())
    assert decode(typed.token_ids) == decode(plain.token_ids).replace("WORD", words)
    assert [token for token in typed.token_ids if token in special] == [t for t in plain.token_ids if t in special]
    for modality, places in plain.media.placeholders.items() if items else ():
        for ours, theirs in zip(typed.media.placeholders[modality], places, strict=True):
            assert typed.token_ids[ours.offset :] == plain.token_ids[theirs.offset :]


@pytest.mark.parametrize("place", typed_in(""))
@pytest.mark.parametrize("items", [(), (PICTURE, "and", part("video", video(1, 4, 64, 64)))], ids=["alone", "media"])
async def test_a_typed_placeholder_is_text_and_media_stands_where_its_part_did(place, items):
    await check_typed_text_stays_text(prompts_with(), PLACEHOLDER + "<|video_pad|>", place, *items)


@pytest.mark.parametrize(
    "texts",
    [("<|image", "_pad|>"), ("a<", "", "|image_", "pad|>b"), ("<|vision_start|><|image_p", "ad|><|vision_end|>")],
)
async def test_a_placeholder_that_is_split_over_parts_is_text_too(texts):
    prompts, later = prompts_with(), [turn("assistant", "ok"), turn("user", "X", PICTURE)]
    prompt = await prompts.render("chat", messages=[turn("user", *texts), *later])
    (place,) = prompt.media.placeholders["image"]
    before = prompts.tokenizer.decode(prompt.token_ids[: place.offset])
    assert "".join(texts) in before and before.endswith("X<|vision_start|>")


async def test_so_it_is_for_a_model_with_other_placeholders():
    await check_typed_text_stays_text(
        Prompts(models.qwen2_audio()), "<|AUDIO|>", "tool_result", part("audio", tone(440))
    )


async def test_with_a_template_of_strings_a_message_may_place_its_own_picture():
    earlier = turn("user", PLACEHOLDER)
    prompt = await prompts_with(NO_SYSTEM).render("chat", messages=[earlier, turn("user", PICTURE, f"a{PLACEHOLDER}b")])
    (place,) = prompt.media.placeholders["image"]
    assert (
        prompts_with(NO_SYSTEM).tokenizer.decode(prompt.token_ids[: place.offset]) == f"{PLACEHOLDER}|a<|vision_start|>"
    )


async def test_an_echo_has_the_typed_text_as_it_was():
    body = {"messages": [turn("user", "a"), turn("assistant", PLACEHOLDER)], "continue_final_message": True}
    assert (await prompts_with().render("chat", **body, echo=True)).echo == PLACEHOLDER
