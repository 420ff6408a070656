"""Where a router under `--placement auto` has put its requests."""

import contextlib
from collections.abc import AsyncIterator

from scripts.compare import counters
from scripts.compare.config import AUTO
from scripts.compare.serving import Figures
from scripts.compare.stack import Stack

PLACEMENTS = {"split": "split", "decode": "wholly on decode", "prefill": "wholly on prefill"}


@contextlib.asynccontextmanager
async def noted(stack: Stack, name: str) -> AsyncIterator[Figures]:
    """Yields figures that, once the block has ended, hold each placement's percentage. Other stacks have none."""
    routers, found = [stack.recipe.router] if stack.name == AUTO else [], Figures()
    before = await counters.read(routers, "pdserve_placements_total", "placement")
    yield found
    if placed := await counters.read(routers, "pdserve_placements_total", "placement") - before:
        found |= {f"{name}_{each}_percent": 100 * placed[each] / placed.total() for each in PLACEMENTS}
