"""Gets the bytes of a request's media, inline, by URL or by id, within the limits."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import TypeGuard

from pdserve.runtime import gc_policy
from pdserve.runtime.shares import Shares
from pdserve.worker.media.download import Downloader, Fetched
from pdserve.worker.media.fetch_settings import FetchSettings
from pdserve.worker.media.files import Files, Scope, loaded
from pdserve.worker.media.url_policy import HostPolicy
from pdserve_engine import limits, progress
from pdserve_engine.errors import Kind, ServeError, invalid, unknown_media
from pdserve_engine.process.tasks import together
from pdserve_engine.requests import data_urls
from pdserve_engine.types import LoadedMedia, Media, Modality

# Reading this much of a request's media holds the event loop for about 2 ms, and saves a thread's switch for each file.
_QUICK_BYTES = 4 * limits.MIB

# A worker does not know the routers' key files, so it shares out its media bytes as if among this many tenants.
_ASSUMED_TENANTS = 64


class _MediaBudget:
    """Counts one request's media bytes, fetched or inline, against its own limit and the whole worker's."""

    def __init__(self, fetcher: "Fetcher", tenant: str) -> None:
        self._tenant = tenant
        self.used = self._fetched = 0
        self._fetcher = fetcher
        self.connections = asyncio.Semaphore(limits.FETCHES_AT_ONCE)

    def count_fetched(self, size: int) -> None:
        self._fetched += size
        if self._fetched > (most := self._fetcher.settings.request_bytes):
            raise invalid(f"the request's media is over the limit of {most:,} bytes")
        self.hold(size)

    def hold(self, size: int) -> None:
        self.used += size
        shares, most = self._fetcher.shares, limits.WORKER_MEDIA_BYTES
        is_allowed = shares.allows(self._tenant, size, most)
        shares.add(self._tenant, size)
        if not is_allowed:
            raise ServeError(Kind.OVERLOADED, f"the worker holds its limit of {most:,} media bytes")


class Fetcher:
    def __init__(self, policy: HostPolicy, files: Files) -> None:
        self.shares = Shares(most_over=1 / 8, tenants=lambda: _ASSUMED_TENANTS)
        self.files = files
        self.settings = FetchSettings.from_environment()
        self._downloader = Downloader(policy, self.settings)

    async def close(self) -> None:
        await self._downloader.close()

    @contextlib.asynccontextmanager
    async def load(
        self,
        media: Sequence[Media],
        scope: Scope,
        settled: Sequence[tuple[str, LoadedMedia]],
        earlier: Sequence[str],
        on_loaded: Callable[[Media, LoadedMedia], None],
    ) -> AsyncIterator[list[LoadedMedia]]:
        """Gives each item's file, whose bytes count as held until the block ends. A repeated source is read once.

        `settled` has the files that a router chose, with their ids. `earlier` has the files' digests, on a resume.
        """
        budget, copies = _MediaBudget(self, scope.caller), {file.digest: file for _, file in settled}
        # A resume's files are looked up first, since caching the others could evict them.
        kept = {
            item: copies.get(digest) or self.files.get(scope, digest)
            for item, digest in zip(media, earlier, strict=False)
        }
        named = self._files_by_id([item for item in media if not kept.get(item)], scope, dict(settled), media)
        for item in (item for item in media if item.source is None):
            if file := kept.get(item) or named.get(item.uuid):
                on_loaded(item, file)
        try:
            found = await self._load_sources(media, scope, budget, kept, on_loaded)
            named |= self._bind_ids(media, found, scope, resuming=bool(earlier))
            for item in media:
                if item not in found:
                    found[item] = _as_named(item, kept.get(item) or named[item.uuid])
                    budget.hold(len(found[item].data))
            yield [found[item] for item in media]
        finally:
            self.shares.add(scope.caller, -budget.used)

    def _files_by_id(
        self, wanted: Sequence[Media], scope: Scope, settled: Mapping[str, LoadedMedia], media: Sequence[Media]
    ) -> dict[str, LoadedMedia]:
        """The files of the ids that come with no source anywhere in the request."""
        sent = {item.uuid for item in media if item.source is not None}
        ids = dict.fromkeys(item.uuid for item in wanted if item.uuid not in sent and item.source is None)
        own = {uuid: file for uuid in ids if (file := self.files.get(scope, self.files.digest_of(scope, uuid)))}
        if missing := [uuid for uuid in ids if uuid not in own and uuid not in settled]:
            raise unknown_media(missing)
        return {**own, **settled}

    async def _load_sources(
        self,
        media: Sequence[Media],
        scope: Scope,
        budget: _MediaBudget,
        kept: Mapping[Media, LoadedMedia | None],
        on_loaded: Callable[[Media, LoadedMedia], None],
    ) -> dict[Media, LoadedMedia]:
        """The files of the items that have a source."""
        sent: dict[Media, int] = {}
        for number, item in enumerate(media, 1):
            if item.source is not None:
                sent.setdefault(item, number)

        async def load(item: Media, number: int) -> LoadedMedia:
            on_loaded(item, file := await self._load(item, number, scope, budget, kept.get(item)))
            return file

        files = await together([load(*each) for each in sent.items()])
        return dict(zip(sent, files, strict=True))

    def _bind_ids(
        self, media: Sequence[Media], found: Mapping[Media, LoadedMedia], scope: Scope, resuming: bool
    ) -> dict[str, LoadedMedia]:
        """Binds each id that comes with a source to its file. A resume only lists them: they may name newer files."""
        brought = [item for item in media if item.uuid and item.source is not None]
        if not resuming:
            for item in brought:
                self.files.bind_id(scope, item.uuid, found[item])
        return {item.uuid: found[item] for item in brought}

    async def _load(
        self, item: Media, number: int, scope: Scope, budget: _MediaBudget, kept: LoadedMedia | None
    ) -> LoadedMedia:
        source = item.source
        assert source is not None
        try:
            if kept:
                budget.hold(len(kept.data))
                return kept
            if is_url(source):
                return await self._download(item.modality, source, scope, budget)
            budget.hold(len(source))
            if budget.used <= _QUICK_BYTES:
                return _inline(item.modality, source)
            return await progress.run_on(None, _inline, item.modality, source)
        except ServeError as error:
            raise ServeError(
                error.kind, f"media item {number} ({item.modality}): {error.message}", "messages"
            ) from None

    async def _download(self, modality: Modality, address: str, scope: Scope, budget: _MediaBudget) -> LoadedMedia:
        async with budget.connections:
            cached = functools.partial(self._cached, scope, modality)
            with progress.excused():
                fetched = await self._downloader.get(address, modality, budget.count_fetched, cached)
        gc_policy.count_received(0 if fetched.file else len(fetched.data))
        file = fetched.file or await progress.run_on(None, _inline, modality, fetched.data)
        self.files.bind_url(scope, fetched.url, file, fetched.freshness)
        return file

    def _cached(self, scope: Scope, modality: Modality, url: str) -> Fetched | None:
        file, freshness = self.files.by_url(scope, modality, url)
        return Fetched(url, file.data, freshness, file) if file else None


def is_url(source: str | bytes | None) -> TypeGuard[str]:
    return isinstance(source, str) and source[:5].lower() != "data:"


def _as_named(item: Media, file: LoadedMedia) -> LoadedMedia:
    if file.modality != item.modality:
        raise invalid(f"the uuid {item.uuid!r} was sent with {file.modality}, not {item.modality}", "messages")
    return file


def _inline(modality: Modality, data: str | bytes) -> LoadedMedia:
    frame_list = False
    if isinstance(data, str):
        header, data = data_urls.split(data)
        frame_list = modality == "video" and header.startswith("data:video/jpeg")
        if header.endswith(";base64") and not frame_list:
            data = data_urls.from_base64(data)
    if not data:
        raise invalid("it is empty")
    return loaded(modality, data, frame_list)
