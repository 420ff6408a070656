"""Each kind that the openai and anthropic SDKs define, in each place where it may stand, on vLLM's real renderer.

A kind has to change the prompt unless a list here names it, so a new kind fails until someone has decided its fate.
"""

import re
from typing import get_type_hints

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as BetaMessages
from anthropic.types.message_create_params import MessageCreateParamsBase as Messages
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as Chat
from openai.types.responses.response_create_params import ResponseCreateParamsBase as Responses

from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.vllm.compat import releases
from scripts import models
from tests.support.rendering.prompts import (
    TOOL_FLAGS,
    Prompts,
    worker_environment,  # noqa: F401
)
from tests.support.rendering.sdk_samples import samples

USER = {"role": "user", "content": "Hi"}
ROLES = ("system", "developer", "user", "assistant", "tool")

# A pattern matches the end of a path of kinds, such as messages/user/tool_result/document/base64.
# A summary carries nothing beside the reasoning that it sums up. On its own, it is read.
CARRY_NOTHING = ("redacted_thinking", "advisor_redacted_result", "fallback", "reasoning/summary_text")
RUN_BY_THE_SERVICE = (
    r"(web_search|web_fetch|code_execution|tool_search_tool_bm25|tool_search_tool_regex|advisor|wait)_\d+",
    "web_search|web_search_preview|file_search|code_interpreter|image_generation|programmatic_tool_calling",
    "mcp|mcp_toolset.*|clock|tool_search",
)
REFUSED = (
    # These are stored elsewhere, encrypted, or in a format that we do not read. The SDK's first document is a PDF.
    "item_reference|compaction_trigger|input/compaction|container_upload|assistant/audio|file_id.*|image/file",
    "document|document/(base64|url|file)|web_fetch_result|audio/pcm|image_generation_call",
    # These are tools with no schema, their calls, and settings that change along the way.
    r"tools/(apply_patch|computer|computer_use_preview|local_shell|shell|video_read)",
    r"additional_tools/(apply_patch|computer|computer_use_preview|local_shell|shell)",
    r"(bash|computer|computer_toolset|browser_toolset|memory|text_editor)_\d+",
    "video_(read|metadata)_call.*|input_video_reference|configuration_update.*|reasoning_deadline",
    "tool_search_output/(?!function|custom|namespace).*",
    *["tool_search_(call|output).*"] * (not releases.installed().tool_search),
    # These have no place where they stand, or name a tool that the request does not have.
    "user/(thinking|tool_use)|assistant/(input_image|function_call|custom)|developer/input_image",
    "(user|assistant)/tool_(addition|removal).*|tool_(addition|removal)(/tool_reference|/mcp_.*)?",
)
ONLY_IN_RESPONSES = "tools/custom"


@pytest.fixture(scope="module")
def models_prompts():
    """The templates write earlier reasoning, as those of reasoning models do."""

    def prompts(model):
        template = (model / "chat_template.jinja").read_text().replace("{{ m.role }}", "{{ m.role }}{{ m.reasoning }}")
        return Prompts(model, *TOOL_FLAGS, template=template)

    return prompts(models.qwen3_vl()), prompts(models.qwen2_audio())


async def fate(prompts, dialect, field, sample):
    turns = "input" if dialect == "responses" else "messages"

    def body(*values):
        return {turns: [USER, *values, USER]} if field == turns else {turns: [USER], field: list(values)}

    try:
        ignored = (await prompts.read(dialect, **body(sample.versions[0]))).ignored
        first, second = [await prompts.render(dialect, **body(version)) for version in sample.versions]
    except ServeError as error:
        # A picture that the template has no place for is named as a media item.
        names = (*filter(lambda kind: kind not in ROLES, sample.path), "a PDF", "a media item has no place")
        named = error.kind is Kind.INVALID_REQUEST and any(name in error.message for name in names)
        return "refused" if named else f"refused, but not by name: {error.message}"
    if any(name.endswith(sample.path) for name in ignored):
        return "counted"
    if sample.versions[0] == sample.versions[1]:  # It has no text of its own, so it has to show by being there.
        second = await prompts.render(dialect, **body(*filter(None, [sample.without])))
    return "read" if first.token_ids != second.token_ids else "dropped"


def expected(dialect, path):
    refused = (*REFUSED, ONLY_IN_RESPONSES) if dialect in ("chat", "tokenize") else REFUSED
    lists = {"refused": refused, "counted": RUN_BY_THE_SERVICE, "dropped": CARRY_NOTHING}
    return next((name for name, kinds in lists.items() if re.search(rf"(^|/)({'|'.join(kinds)})$", path)), "read")


@pytest.mark.parametrize(
    ("dialect", "sdk", "field"),
    [
        *((dialect, Chat, field) for dialect in ("chat", "tokenize") for field in ("messages", "tools")),
        *(("responses", Responses, field) for field in ("input", "tools")),
        *(("messages", sdk, field) for sdk in (Messages, BetaMessages) for field in ("system", "messages", "tools")),
        *(("count_tokens", Messages, field) for field in ("system", "messages", "tools")),
    ],
    ids=lambda value: value if isinstance(value, str) else value.__module__.split(".")[2],
)
async def test_each_kind_changes_the_prompt_or_is_refused_by_name(models_prompts, dialect, sdk, field):
    sees, hears = models_prompts
    found = list(samples(get_type_hints(sdk)[field]))
    wrong = {}
    for sample in found:
        path = "/".join((field, *sample.path))
        if (met := await fate(hears if "input_audio" in path else sees, dialect, field, sample)) != expected(
            dialect, path
        ):
            wrong[path] = met
    assert found
    assert not wrong, "\n".join(f"{path}: {met}" for path, met in wrong.items())


async def test_a_summary_stands_for_reasoning_that_is_not_given(models_prompts):
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Tides follow the moon."}]}
    answer = {"role": "assistant", "content": "Yes."}
    assert "Tides follow the moon." in await models_prompts[0].text("responses", input=[USER, item, answer, USER])
