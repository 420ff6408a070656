"""Rewrites a Messages body in the few kinds of block that vLLM's conversion keeps."""

import re
from functools import partial
from typing import Any

import msgspec

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import Json, objects, text_part
from pdserve_engine.vllm.rendering.dialects.content import parts, tools
from pdserve_engine.vllm.rendering.dialects.content.parts import refused, string

# Claude Code's line differs in every request, so it would spoil the prefix cache. vLLM drops its whole block.
_BILLING_LINES = re.compile(r"\A(?:x-anthropic-billing-header[^\n]*\n?)+")
_NOTHING_TO_READ = ("redacted_thinking", "fallback")
_RECORDS = (
    *("server_tool_use", "web_search_tool_result", "tool_search_tool_result", "advisor_tool_result"),
    *("code_execution_tool_result", "bash_code_execution_tool_result", "text_editor_code_execution_tool_result"),
    *("mcp_tool_use", "mcp_tool_result", "mcp_tool_listing", "browser_state"),
)
# The kinds that vLLM keeps, and where. A place is a message's role, or the type of the block around.
_PLACES = {
    "image": ("user", "assistant", "tool_result", "document"),
    "thinking": ("assistant",),
    "tool_use": ("assistant",),
    "tool_result": ("user", "assistant"),
    "tool_reference": ("tool_result",),
    "tool_addition": ("system",),
    "tool_removal": ("system",),
}


def _source(block: Json) -> Json:
    if not isinstance(source := block.get("source"), dict) or not source:
        raise invalid(f"a block of type {block['type']!r} needs a source", "messages")
    if source.get("type") == "file":
        raise refused(f"{block['type']} with a file_id", parts.NO_FILES)
    return source


def _blocks(content: Any, place: str) -> list[Any]:
    given = content if isinstance(content, list) else [text_part(content)] if content else []
    if not all(isinstance(block, dict) for block in given):
        raise invalid(f"the content of a {place} must be a string or a list of blocks", "messages")
    return parts.rewritten(given, partial(_read, place=place))


def _document(block: Json, place: str) -> str | list[Any]:
    source, heading = _source(block), parts.lines(block.get("title"), block.get("context"))
    match source.get("type"):
        case "text":
            return parts.lines(heading, string(source, "data"))
        case "base64":
            url = f"data:{source.get('media_type')};base64,{string(source, 'data')}"
            return parts.lines(heading, parts.file_text("document", url))
        case "content":
            inner = _blocks(source.get("content"), place if place == "system" else "document")
            return [text_part(heading + "\n"), *inner] if heading else inner
    raise refused("document by URL", "send its text, or the pages of a PDF as pictures")


def _tool_result(block: Json, place: str) -> list[Any]:
    # A chat message has no field that marks a failure.
    content = [text_part("Error:")] * (block.get("is_error") is True)
    content += _blocks(block.get("content"), "tool_result")
    if place == "assistant":  # vLLM would write a list as Python does, with a picture's base64 in it.
        return [text_part("Tool result: "), *_blocks(content, place)]
    return [{**block, "content": content}]


def _read(block: Json, place: str) -> str | list[Any]:
    match kind := str(block.get("type")):
        case "text":
            text = string(block, "text")
            return [text_part(_BILLING_LINES.sub("", text))] if place == "system" else [block]
        case "document":
            return _document(block, place)
        case "search_result":
            texts = (string(each, "text") for each in _blocks(block.get("content"), kind))
            return parts.lines(block.get("title"), block.get("source"), *texts)
        case "web_fetch_tool_result":
            if not (isinstance(result := block.get("content"), dict) and isinstance(result.get("content"), dict)):
                return parts.record(block)
            return _blocks([text_part(parts.record(result | {"content": None})), result["content"]], place)
        case "compaction" if block.get("content") or not block.get("encrypted_content"):
            return parts.lines(block.get("content"))
        case "compaction":
            raise refused(kind, "its summary is encrypted; send the earlier messages")
        case "container_upload":
            raise refused(kind, parts.NO_FILES)
        case "tool_reference" if place != "tool_result":
            return string(block, "tool_name")
    if kind in _NOTHING_TO_READ:
        return []
    if kind in _RECORDS:
        return parts.record(block)
    if place not in _PLACES.get(kind, ()):
        raise refused(kind, f"the model cannot be given such a block in {place} content")
    if kind == "image":
        _source(block)
    if kind in ("tool_addition", "tool_removal") and isinstance(change := block.get("tool"), dict):
        if str(change.get("type")).startswith("mcp_"):
            raise refused(change["type"], "pdserve calls no MCP servers; describe the tool as one of your own")
        for tool in objects([change.get("definition")]):
            if not _has_schema(tool):
                raise refused(tool["type"], tools.NO_SCHEMA)
    return _tool_result(block, place) if kind == "tool_result" else [block]


def _content(content: Any, role: str) -> Any:
    if isinstance(content, str):
        return _BILLING_LINES.sub("", content) if role == "system" else content
    return _blocks(content, role) if isinstance(content, list) else content


def _has_schema(tool: Json) -> bool:
    return tool.get("type") in (None, "custom")


def rewrite(fields: Json) -> list[str]:
    """Rewrites a Messages body in place. Returns the names of the fields and tools that are ignored."""
    if "system" in fields:
        fields["system"] = _content(fields["system"], "system")
    unread: dict[str, None] = {}
    for message in objects(fields.get("messages")):
        if (role := message.get("role")) in ("user", "assistant", "system") and "content" in message:
            message["content"] = _content(message["content"], role)
            unread |= {f"messages.{key}": None for key in message if key not in ("role", "content") and message[key]}
    for tool in objects(fields.get("tools")):
        if examples := tool.pop("input_examples", None):
            written = msgspec.json.encode(examples).decode()
            tool["description"] = parts.lines(tool.get("description"), f"Example inputs: {written}")
    return [*tools.drop_built_in(fields, _has_schema), *unread]
