"""The tools of a Responses body, as the model is shown them.

A custom tool becomes a function of one string. vLLM does that too, but not for gpt-oss, and in its older releases not
with a grammar or in a namespace.
"""

from collections.abc import Iterator
from typing import Any

import pydantic
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.tool_parsers.utils import CUSTOM_TOOL_INPUT_KEY, custom_tool_parameters, flat_namespace_tool_name

from pdserve_engine.errors import invalid
from pdserve_engine.requests.bodies import Json, objects
from pdserve_engine.requests.outlines import CallForm
from pdserve_engine.vllm.compat import releases
from pdserve_engine.vllm.rendering.dialects.content import tools
from pdserve_engine.vllm.rendering.dialects.content.parts import refused

_TOOLS: Any = (ResponsesRequest.model_fields["tools"].annotation, ...)
_ECHO: Any = pydantic.create_model("Echo", tools=_TOOLS)
_NAMED = ("function", "custom")


def _description(tool: Json) -> Any:
    if not (isinstance(form := tool.get("format"), dict) and form.get("type") == "grammar"):
        return tool.get("description")
    rule = f"The `{CUSTOM_TOOL_INPUT_KEY}` argument must match this {form.get('syntax')} grammar:"
    return "\n\n".join(map(str, filter(None, (tool.get("description"), f"{rule}\n{form.get('definition')}"))))


def _as_function(tool: Any) -> Any:
    """Turns a custom tool into a function of one string, also inside a namespace. Other tools stay as they are."""
    if not isinstance(tool, dict):
        return tool
    if tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
        return tool | {"tools": list(map(_as_function, tool["tools"]))}
    if tool.get("type") != "custom":
        return tool
    function = {"type": "function", "description": _description(tool), "parameters": custom_tool_parameters()}
    return function | {key: tool[key] for key in ("name", "defer_loading") if key in tool}


def _call_forms(tools: list[Json], namespace: str | None = None) -> Iterator[tuple[str, CallForm]]:
    """Yields the name that the model writes for each custom tool, with the form of that tool's calls."""
    for tool in tools:
        name = str(tool.get("name"))
        if tool.get("type") == "namespace":
            yield from _call_forms(objects(tool.get("tools")), name)
        elif tool.get("type") == "custom":
            called = flat_namespace_tool_name(namespace, name) if namespace else name
            yield called, CallForm("custom_tool_call", name, namespace)


def _merged(tools: list[Any]) -> list[Any]:
    """A later tool takes the place of an earlier one of its name, and a namespace gains the later one's tools."""
    found: dict[Any, Any] = {}
    for index, tool in enumerate(tools):
        key = (str(tool.get("type")), str(tool.get("name"))) if isinstance(tool, dict) else index
        if key in found and tool.get("type") == "namespace":
            tool = tool | {"tools": _merged([*objects(found[key].get("tools")), *objects(tool.get("tools"))])}
        found[key] = tool
    return list(found.values())


def _is_shown(tool: Json) -> bool:
    if tool.get("type") == "tool_search":
        return releases.installed().tool_search and tool.get("execution") == "client"
    return tool.get("type") in (*_NAMED, "namespace", None)


class Tools:
    def __init__(self, fields: Json) -> None:
        added = [item for item in objects(fields.get("input")) if item.get("type") == "additional_tools"]
        if not all(isinstance(each.get("tools", []), list) for each in (fields, *added)):
            raise invalid("tools must be a list", "tools")
        if added:
            fields["tools"] = _merged([tool for each in (fields, *added) for tool in each.get("tools", ())])
        given, choice = fields.get("tools", []), fields.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") not in (*_NAMED, "allowed_tools"):
            raise refused(choice.get("type"), "tool_choice can name only a function or a custom tool", "tool_choice")
        self.ignored = tools.drop_built_in(fields, _is_shown)
        self.calls = dict(_call_forms(objects(given)))
        self.echo: Json = {}
        if self.calls:
            fields["tools"] = list(map(_as_function, fields["tools"]))
        if isinstance(choice, dict) and choice["type"] == "custom":
            fields["tool_choice"], self.echo["tool_choice"] = choice | {"type": "function"}, choice
        if self.calls or self.ignored:
            self.echo |= _ECHO(tools=given).model_dump(mode="json", by_alias=True)
