"""The tools that OpenAI and Anthropic define themselves. A request names them, and gives a model no schema."""

from collections.abc import Callable

from pdserve_engine.requests.bodies import Json, objects
from pdserve_engine.vllm.rendering.dialects.content.parts import refused

# The service would run these, so a caller that does without them misses no call. The types start with these words.
_RUN_BY_SERVICE = (
    *("web_search", "web_fetch", "file_search", "tool_search", "code_execution", "code_interpreter", "advisor"),
    *("image_generation", "programmatic_tool_calling", "mcp", "clock", "wait"),
)
NO_SCHEMA = "the model does not know this built-in tool; describe it as a tool of your own, with a schema"


def drop_built_in(fields: Json, is_shown: Callable[[Json], bool]) -> list[str]:
    """Takes out the tools that the service would run, and returns their names as ignored fields. Refuses the others."""
    if not (built_in := [tool for tool in objects(fields.get("tools")) if not is_shown(tool)]):
        return []
    kinds = [str(tool.get("type")) for tool in built_in]
    for kind in kinds:
        if not kind.startswith(_RUN_BY_SERVICE):
            raise refused(kind, NO_SCHEMA, "tools")
    fields["tools"] = [tool for tool in fields["tools"] if not isinstance(tool, dict) or is_shown(tool)]
    choice = fields.get("tool_choice")
    mode, name = (choice.get("type"), choice.get("name")) if isinstance(choice, dict) else (choice, None)
    for tool in built_in:
        if (name and name == tool.get("name")) or (mode in ("required", "any") and not fields["tools"]):
            raise refused(tool.get("type"), "tool_choice asks for this tool, and pdserve runs none", "tool_choice")
    if any(kind.startswith("tool_search") for kind in kinds):  # Nothing is left to load a deferred tool.
        for tool in objects(fields["tools"]):
            for each in (tool, *objects(tool.get("tools"))):
                each.pop("defer_loading", None)
    if not fields["tools"]:
        del fields["tools"]
        if mode in ("auto", "none"):
            del fields["tool_choice"]
    return [f"tools.{kind}" for kind in dict.fromkeys(kinds)]
