"""Follows a request's files as they are fetched, so that work on the first ones need not wait for the last."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence

from pdserve_engine.types import LoadedMedia, Media

logger = logging.getLogger(__name__)

# Downloads that end within this time are not worth a rendering of their own.
_SLOW_SECONDS = 0.05


class Arrivals:
    def __init__(self, media: Sequence[Media]) -> None:
        self._media = media
        self._files: dict[Media, LoadedMedia] = {}
        self._more = asyncio.Event()

    def add(self, item: Media, file: LoadedMedia) -> None:
        self._files[item] = file
        self._more.set()

    async def follow(self, begin: Callable[[Sequence[LoadedMedia]], Awaitable[None]]) -> None:
        """Gives `begin` the files before the first missing one, each time that there are more and until none is."""
        given = -1
        try:
            while True:
                await asyncio.sleep(_SLOW_SECONDS)
                self._more.clear()
                first = [self._files[item] for item in itertools.takewhile(self._files.__contains__, self._media)]
                if len(first) == len(self._media):
                    return
                if len(first) > given:
                    given = len(first)
                    await begin(first)
                await self._more.wait()
        except Exception:  # No request fails for its early start. A caller's mistake shows again in the rendering.
            logger.debug("a request's first files could not be used early", exc_info=True)
