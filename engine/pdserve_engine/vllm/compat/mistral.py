"""Lets mistral_common make room for media in a prompt. vLLM gives it the raw messages, and it would load each URL.

It uses an item only for its size, so it gets a blank one of the size that our decoder found. The file itself would be
read by other rules, such as with no regard for a photo's rotation, and could then get the wrong room.
"""

import base64
import functools
import io
import wave
from collections.abc import Awaitable, Callable
from typing import Any

from PIL import Image
from vllm.utils.mistral import is_mistral_tokenizer

from pdserve_engine.requests.bodies import MEDIA_SCHEME, read_part


def _blank(modality: str, decoded: Any) -> dict[str, Any]:
    file = io.BytesIO()
    if modality == "image":
        Image.new("1", decoded.size).save(file, "PNG")
    else:
        samples, rate = decoded
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, int(rate), 0, "NONE", ""))
            sound.writeframes(bytes(2 * len(samples)))
    mime = "image/png" if modality == "image" else "audio/wav"
    url = f"data:{mime};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def take_over(renderer: Any, with_decoded: Callable[[int, Callable[[Any], Any]], Awaitable[Any]]) -> None:
    """Gives mistral_common blank media. `with_decoded` calls a function on the request's item of a given number."""
    if not is_mistral_tokenizer(renderer.tokenizer):
        return
    apply = renderer._apply_chat_template_async

    async def part(given: Any) -> Any:
        if not (isinstance(given, dict) and (item := read_part(given))):
            return given
        number = int(str(item.source).removeprefix(MEDIA_SCHEME))
        return await with_decoded(number, functools.partial(_blank, item.modality))

    async def message(given: dict[str, Any]) -> dict[str, Any]:
        if given["role"] == "developer":  # mistral_common has no such role, and vLLM renames it only for templates.
            given = given | {"role": "system"}
        if not isinstance(given.get("content"), list):
            return given
        return given | {"content": [await part(each) for each in given["content"]]}

    async def instead(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> Any:
        return await apply(tokenizer, [await message(each) for each in messages], **options)

    renderer._apply_chat_template_async = instead
