"""What the model is given for the parts that vLLM drops or refuses, on vLLM's real renderer."""

import base64

import msgspec
import pytest
from vllm.entrypoints.openai.parser.harmony_utils import parse_chat_inputs_to_harmony_messages

from pdserve_engine.errors import ServeError
from pdserve_engine.requests.outlines import CallForm, ResponseOutline
from pdserve_engine.vllm.rendering.dialects import harmony
from scripts import models
from scripts.samples import part, picture, tone
from tests.support.rendering.prompts import (
    TOOL_FLAGS,
    Prompts,
    worker_environment,  # noqa: F401
)

USER = {"role": "user", "content": "Hi"}
NOTE = "The key is under the mat. Grüße!"
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"
FUNCTION = {"name": "time", "input_schema": {}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def b64(data):
    return base64.b64encode(data).decode()


def text(words, kind="text"):
    return {"type": kind, "text": words}


def said(*parts, role="user"):
    return {"role": role, "content": list(parts)}


def tool_result(*blocks, **more):
    call = said({"type": "tool_use", "id": "c1", "name": "read", "input": {}}, role="assistant")
    return [USER, call, said({"type": "tool_result", "tool_use_id": "c1", "content": list(blocks), **more})]


def file_in_each_place(data, mime):
    url = f"data:{mime};base64,{b64(data)}"
    document = {"type": "document", "source": {"type": "base64", "media_type": mime, "data": b64(data)}}
    file, input_file = {"type": "file", "file": {"file_data": url}}, {"type": "input_file", "file_data": url}
    return [
        ("chat", {"messages": [said(file)]}),
        ("chat", {"messages": [USER, said(file, role="tool") | {"tool_call_id": "c1"}]}),
        ("tokenize", {"messages": [said({"type": "file", "file": {"file_data": b64(data)}})]}),
        ("responses", {"input": [said(input_file)]}),
        ("responses", {"input": [USER, {"type": "function_call_output", "call_id": "c1", "output": [input_file]}]}),
        ("messages", {"messages": [said(document)]}),
        ("count_tokens", {"messages": tool_result(document)}),
    ]


@pytest.fixture(scope="module")
def prompts():
    return Prompts(models.qwen3_vl(), *TOOL_FLAGS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_text_file_is_read(prompts, encoding):
    for dialect, body in file_in_each_place(NOTE.encode(encoding), "text/plain"):
        assert f"\n{NOTE}<|im_end|>" in await prompts.text(dialect, **body), dialect


@pytest.mark.parametrize(
    ("data", "mime", "advice"),
    [
        (b"%PDF-1.7 all in ASCII", "application/pdf", "PDF .* send its text, or its pages as pictures"),
        (b"%PDF-1.7 all in ASCII", "text/plain", "PDF"),
        (picture(1), "image/png", "must hold text in UTF-8"),
        (b"PK\3\4\0\0", "application/zip", "must hold text in UTF-8"),
    ],
    ids=["pdf", "mislabelled_pdf", "picture", "archive"],
)
async def test_any_other_file_is_refused_with_what_to_send(prompts, data, mime, advice):
    for dialect, body in file_in_each_place(data, mime):
        with pytest.raises(ServeError, match=advice) as caught:
            await prompts.render(dialect, **body)
        assert caught.value.param == ("input" if dialect == "responses" else "messages")


async def test_a_document_has_its_title_and_stands_apart_from_the_question(prompts):
    document = {"type": "document", "title": "Note", "context": "Old", "source": {"type": "text", "data": NOTE}}
    prompt = await prompts.text("messages", messages=[said(text("Read"), document, text("Where?"))])
    assert f"Read\nNote\nOld\n{NOTE}\nWhere?" in prompt


async def test_a_failed_tool_says_so(prompts):
    assert "tool\nError:\nNo file" in await prompts.text(
        "messages", messages=tool_result(text("No file"), is_error=True)
    )


@pytest.mark.parametrize("spelling", ["input_audio", "audio_url"])
async def test_audio_in_a_response_gives_the_prompt_that_it_gives_in_chat(spelling):
    hears, url = Prompts(models.qwen2_audio()), part("audio", tone(440))["audio_url"]["url"]
    source = url if spelling == "audio_url" else {"data": b64(tone(440)), "format": "wav"}
    response = await hears.render("responses", input=[said({"type": "input_audio", spelling: source})])
    chat = await hears.render("chat", messages=[said(part("audio", url))])
    assert (response.token_ids, response.media.hashes) == (chat.token_ids, chat.media.hashes)


@pytest.mark.parametrize("head", [{}, {"type": "message", "id": "m1", "status": "completed"}], ids=["bare", "whole"])
async def test_every_part_of_an_earlier_answer_is_kept(prompts, head):
    parts = (text("One. ", "output_text"), text("Two. ", "output_text"), {"type": "refusal", "refusal": "No more."})
    prompt = await prompts.text("responses", input=[USER, said(*parts, role="assistant") | head, USER])
    assert "assistant\nOne. Two. No more.<|im_end|>" in prompt


async def test_arguments_that_are_no_object_are_kept(prompts):
    call = {"type": "function_call", "call_id": "c1", "name": "time", "arguments": '{"city": "Os'}
    assert r"{\"city\": \"Os" in await prompts.text("responses", input=[USER, call, USER])


@pytest.mark.parametrize(
    "system",
    [f"{BILLING}\nBe brief.", [text(f"{BILLING}\nBe brief.")], [text(BILLING), text("Be brief.")]],
    ids=["string", "one_block", "two_blocks"],
)
async def test_only_the_billing_line_goes(prompts, system):
    plain = await prompts.text("messages", system="Be brief.", messages=[USER])
    inline = [{"role": "system", "content": system}, USER]
    assert await prompts.text("messages", system=system, messages=[USER]) == plain
    assert await prompts.text("count_tokens", messages=inline) == plain
    assert await prompts.text("chat", messages=inline) == plain


@pytest.mark.parametrize("dialect", ["messages", "count_tokens"])
@pytest.mark.parametrize(
    ("content", "ending"),
    [("One, two,", "One, two,"), ([text("One, "), text("two,")], "One, two,"), ("", ""), ([], "")],
    ids=["string", "blocks", "empty", "no_blocks"],
)
async def test_a_last_turn_of_the_assistant_is_continued(prompts, dialect, content, ending):
    prompt = await prompts.text(dialect, messages=[USER, {"role": "assistant", "content": content}])
    assert prompt == await prompts.text(dialect, messages=[USER]) + ending


async def test_a_custom_tool_shows_its_grammar_and_is_called_as_one(prompts):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    patch = {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": grammar}
    tools = [patch, {"type": "namespace", "name": "fs", "description": "", "tools": [patch]}, {"type": "web_search"}]
    choice = {"type": "custom", "name": "apply_patch"}
    prompt = await prompts.render("responses", input="Hi", tools=tools, tool_choice=choice)
    outline = msgspec.json.decode(prompt.reply, type=ResponseOutline)
    assert prompts.tokenizer.decode(prompt.token_ids).count(r"lark grammar:\nstart: hunk+") == 2
    assert outline.calls == {
        "apply_patch": CallForm("custom_tool_call", "apply_patch"),
        "fs__apply_patch": CallForm("custom_tool_call", "apply_patch", "fs"),
    }
    assert [tool["type"] for tool in outline.response["tools"]] == ["custom", "namespace", "web_search"]
    assert (outline.response["tools"][0]["format"], outline.response["tool_choice"]) == (grammar, choice)


async def test_a_search_and_encrypted_reasoning_share_the_answers_turn(prompts):
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "tides"}}
    history = [USER, sealed, search, sealed, {"role": "assistant", "content": "At six."}, USER]
    prompt = await prompts.text("responses", input=history)
    assert prompt.count("assistant\n") == 2 and '"query":"tides"}}\nAt six.' in prompt and "gAAAA" not in prompt


@pytest.mark.parametrize("own", [[], [FUNCTION]], ids=["alone", "beside_a_function"])
async def test_a_server_tool_is_left_out_and_named_as_ignored(prompts, own):
    body = {"messages": [USER], "tools": [SEARCH, *own], "tool_choice": {"type": "auto"}}
    without = {"messages": [USER]} | ({"tools": own} if own else {})
    assert await prompts.text("messages", **body) == await prompts.text("messages", **without)
    assert (await prompts.read("messages", **body)).ignored == ["tools.web_search_20250305"]


@pytest.mark.parametrize(
    ("dialect", "body", "name"),
    [
        ("messages", {"tools": [SEARCH], "tool_choice": {"type": "any"}}, "web_search_20250305"),
        ("messages", {"tools": [SEARCH, FUNCTION], "tool_choice": {"type": "tool", "name": "web_search"}}, "20250305"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ("chat", {"functions": [{"name": "time"}]}, "functions"),
        ("chat", {"messages": [said({"type": "text", "content": "Hi"})]}, "'text' needs"),
        ("chat", {"messages": [said({"type": "file", "file": {"file_id": "f"}})]}, "file_id"),
        ("responses", {"input": [said({"type": "input_file", "file_url": "https://example.com/a"})]}, "file_url"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_done_without_is_refused_by_name(prompts, dialect, body, name):
    with pytest.raises(ServeError, match=name):
        await prompts.render(dialect, **{"input" if dialect == "responses" else "messages": [USER]} | body)


async def test_gpt_oss_is_given_every_text_and_refuses_what_it_would_drop(prompts, monkeypatch):
    """Its vocabulary cannot be had here, so this stops at the messages that vLLM would encode."""
    answer = said(
        text(""), {"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}, role="assistant"
    )
    reading = await prompts.read("chat", messages=[USER, answer])
    reading.body.messages[1]["content"] = list(reading.body.messages[1]["content"])
    _, message = parse_chat_inputs_to_harmony_messages(harmony.as_text(reading.body.messages))
    assert [each.text for each in message.content] == ["Hm.", "No."]

    monkeypatch.setattr(prompts.renderer.online, "use_harmony", True)
    with pytest.raises(ServeError, match="gpt-oss cannot continue"):
        await prompts.render("messages", messages=[USER, {"role": "assistant", "content": "One,"}])
    with pytest.raises(ServeError, match="gpt-oss takes no image"):
        await prompts.render("chat", messages=[said(part("image", picture(1)))])
