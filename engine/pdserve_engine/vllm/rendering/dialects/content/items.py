"""Rewrites the input of a Responses body in the few kinds of item that every release of vLLM reads whole."""

from typing import Any

from vllm.entrypoints.openai.responses.utils import encode_custom_tool_input

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import Json, objects, text_part
from pdserve_engine.vllm import denied
from pdserve_engine.vllm.rendering.dialects.content import parts
from pdserve_engine.vllm.rendering.dialects.content.parts import refused, string

# The caller ran these tools, so the model sees a call and its output.
_CALLS = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call", "clock_call")
_OUTPUTS = tuple(f"{kind}_output" for kind in _CALLS)
# These items tell what a service did or was told. Each becomes text in a turn of the given role.
_RECORDS = {
    **dict.fromkeys(("web_search_call", "file_search_call", "code_interpreter_call", "program"), "assistant"),
    **dict.fromkeys(("program_output", "mcp_list_tools", "mcp_call", "mcp_approval_request"), "assistant"),
    **dict.fromkeys(("mcp_approval_response", "current_time_reminder"), "user"),
}
# vLLM reads these items itself, or refuses them by name in a release that cannot.
_AS_THEY_ARE = ("function_call", "tool_search_call", "tool_search_output")
_INSTEAD = {
    "item_reference": f"{denied.NO_STORE}; send the item itself",
    "compaction": "its summary is encrypted; send the earlier items",
    "image_generation_call": "send the picture as an input_image",
}


def _part(part: Json) -> str | list[Any]:
    match kind := str(part.get("type")):
        case "input_text" | "output_text" | "text":
            return [text_part(string(part, "text"))]
        case "refusal":
            return [text_part(string(part, "refusal"))]
        case "input_file":
            return parts.openai_file(kind, part)
        case "input_image" | "input_audio" | "computer_screenshot" if part.get("file_id"):
            raise refused(f"{kind} with a file_id", parts.NO_FILES)
        case "input_audio" if isinstance(form := part.get("format"), dict) and form.get("type") == "audio/pcm":
            raise refused("input_audio as audio/pcm", "send a file with a header, such as WAV")
        case "input_image" | "input_audio":
            return [part]
        case "computer_screenshot":
            return [{"type": "input_image", "image_url": part.get("image_url"), "detail": "auto"}]
    raise refused(kind, "a part must be input_text, input_image, input_audio or input_file")


def _parts(content: Any) -> list[Json]:
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise invalid("an item's content or output must be a string or a list of parts", "input")
    return parts.rewritten(content, _part)


def _message(item: Json) -> Json:
    if item.get("tool_calls"):
        raise refused("tool_calls", "send each call as a function_call item")
    if isinstance(item.get("content"), str):
        return item
    content = _parts(item.get("content"))
    if item.get("role") != "assistant":
        return item | {"content": content}
    for part in content:
        if part["type"] != "text":
            raise refused(part["type"], "an assistant's message can hold only text")
    return item | {"content": "".join(part["text"] for part in content)}  # vLLM would read only the first.


def _output(item: Json, output: Any) -> Json:
    if not isinstance(output, str):
        output = _parts(output)
        if all(part["type"] == "text" for part in output):  # For gpt-oss, vLLM takes only a string.
            output = "\n".join(part["text"] for part in output)
    return {"type": "function_call_output", "call_id": item.get("call_id") or item.get("id") or "", "output": output}


def _call(item: Json, name: str, arguments: str) -> Json:
    call = {"type": "function_call", "call_id": string(item, "call_id"), "name": name, "arguments": arguments}
    return call | {"namespace": item.get("namespace")}


def _reasoning(item: Json) -> Json | None:
    """Only the service that encrypted reasoning can read it, so what is left is its summary, or nothing."""
    if not (text := parts.lines(*(part.get("text") for part in objects(item.get("content") or item.get("summary"))))):
        return None
    return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}], "encrypted_content": None}


def kind_of(item: Json) -> str:
    return str(item.get("type") or ("message" if "role" in item else "item_reference"))


def _item(item: Json) -> Json | None:
    match kind := kind_of(item):
        case "message":
            return _message(item)
        case "reasoning":
            return _reasoning(item)
        case "custom_tool_call":
            return _call(item, string(item, "name"), encode_custom_tool_input(string(item, "input")))
        case "function_call_output" | "custom_tool_call_output":
            return _output(item, item.get("output"))
        case "computer_call_output":
            return _output(item, [item.get("output")])
        case "additional_tools":
            return None  # These tools have been added to the request's own.
    if kind in _AS_THEY_ARE:
        for tool in objects(item.get("tools")):
            if tool.get("type") not in ("function", "custom", "namespace"):
                raise refused(tool.get("type"), f"a {kind} cannot load a built-in tool")
        return item
    if kind in _CALLS:
        return _call(item, kind.removesuffix("_call"), parts.record(item))
    if kind in _OUTPUTS:
        return _output(item, parts.record(item))
    if kind in _RECORDS:
        return {"role": _RECORDS[kind], "content": parts.record(item)}
    raise refused(kind, _INSTEAD.get(kind, "the model cannot be given such an item"))


def rewritten(given: list[Any]) -> list[Json]:
    """Rewrites the items. A record joins a neighbour of the same role, since many templates want roles to alternate."""
    items: list[Json] = []
    after_record = False
    for each in given:
        if not isinstance(each, dict):
            raise invalid("input must be a string or a list of items", "input")
        if (item := _item(each)) is None:
            continue
        is_record, pair = kind_of(each) in _RECORDS, (*items[-1:], item)
        joins = items and (is_record or after_record) and items[-1].get("role") == item.get("role")
        if joins and all(isinstance(turn.get("content"), str) for turn in pair):
            items[-1] = item | {"content": parts.lines(*(turn["content"] for turn in pair))}
        else:
            items.append(item)
        after_record = is_record
    return items
