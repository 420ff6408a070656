"""First tokens for media that no stack has seen, and for media that pdserve has been asked to prepare."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import aiohttp

from pdserve.tools.bench.targets.target import Body
from pdserve.tools.bench.workloads import media
from scripts import samples
from scripts.compare import footage, serving
from scripts.compare.serving import Figures
from scripts.compare.stack import Failed, Stack
from scripts.paced import launch, pace

PHOTO_SIZE = (4000, 3000)


def picture(size: media.Size) -> Body:
    return samples.part("image", media.picture(size, random.Random()))


def photo() -> Body:
    return picture(PHOTO_SIZE)


@dataclass(frozen=True)
class Kind:
    """One measure's requests."""

    name: str
    label: str
    parts: Callable[[], list[Body]]
    requests: int
    """How many of them a round times."""

    async def ask(self, stack: Stack) -> Figures:
        payloads = [stack.question_about(*self.parts()) for _ in range(self.requests)]
        return await serving.one_by_one(stack, self.name, payloads)

    async def ask_prepared(self, stack: Stack) -> Figures:
        """The question names its media by the ids that the preparation has given."""
        times = []
        for _ in range(self.requests):
            ids = await _prepare(stack, parts := self.parts())
            named = [{"type": p["type"], p["type"]: None, "uuid": uuid} for p, uuid in zip(parts, ids, strict=True)]
            found = await serving.one_by_one(stack, "one", [stack.question_about(*named)])
            times.append(found["one_first_token_ms"])
        return {f"prepared_{self.name}_first_token_ms": statistics.median(times)}

    def engine(self, tokens: int) -> Figures:
        """The emulated GPU's time for a prompt of this length. All of it counts as media."""
        chunks = [(done, min(launch.CHUNK_TOKENS, tokens - done)) for done in range(0, tokens, launch.CHUNK_TOKENS)]
        return {f"{self.name}_first_token_ms": 1000 * sum(pace.step_seconds([each], each[1]) for each in chunks)}


KINDS = {
    kind.name: kind
    for kind in (
        Kind("picture", "1080p picture", lambda: [picture((1920, 1080))], 4),
        Kind("photo", "12-megapixel photo", lambda: [photo()], 3),
        Kind("pages", "eight pages", lambda: [picture((1240, 1750)) for _ in range(8)], 1),
        Kind("video", "30-second video", lambda: [footage.video()], 1),
    )
}
ENCODERS, _PAGES_TOKENS = 3, 8 * 2145
COSTLY_SECONDS = pace.step_seconds([(0, _PAGES_TOKENS)]) / _PAGES_TOKENS
"""An encoder's time for a token, if eight pages are to cost it as much as they cost the language model."""
COSTLY_PAGES = replace(KINDS["pages"], name="costly_pages", requests=2)
PREPARED = (KINDS["photo"], KINDS["video"])


async def _prepare(stack: Stack, parts: list[Body]) -> list[str]:
    body = {"model": stack.recipe.model, "messages": [{"role": "user", "content": parts}]}
    async with aiohttp.request("POST", f"{stack.url}/v1/prepare", json=body) as response:
        if not response.ok:
            raise Failed(f"{stack.name} did not prepare: {await response.text()}")
        return list((await response.json())["media_ids"])
