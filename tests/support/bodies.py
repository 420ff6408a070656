"""Parts of the requests that go both to us and to `vllm serve`."""

from scripts.samples import part, picture

TEXT = "Tell me a story."
PICTURE = part("image", picture(21))
BASE = {"model": "tiny", "temperature": 0, "max_tokens": 10}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
