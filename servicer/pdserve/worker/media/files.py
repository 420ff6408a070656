"""The media files that a worker keeps, and the names that lead to them: callers' ids, and URLs."""

import hashlib
from typing import NamedTuple

from msgspec import Struct

from pdserve.worker.media.http_cache import Freshness
from pdserve_engine.memory import Shelf, Sized
from pdserve_engine.types import LoadedMedia, Modality

# What Python spends on an entry's objects.
_ENTRY_BYTES = 512


class Scope(NamedTuple):
    """The caller and cache salt that an id or a URL belongs to. No other scope can see it."""

    caller: str
    cache_salt: str

    def key(self, *name: str) -> bytes:
        return hashlib.sha256(ascii((*self, *name)).encode()).digest()


class FileRef(Struct, frozen=True):
    """What an id or a URL leads to."""

    digest: str
    freshness: Freshness | None = None
    """Set only for a URL."""
    holder: str = ""
    """The worker that was given the file. Set only for an id in the `Directory`."""
    file_bytes: int = 0
    told_number: int = 0

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + (len(self.freshness.etag) + len(self.freshness.last_modified) if self.freshness else 0)


def loaded(modality: Modality, data: bytes, frame_list: bool = False) -> LoadedMedia:
    digest = hashlib.sha256(f"{modality} {frame_list} ".encode())
    digest.update(data)
    return LoadedMedia(modality, data, digest.hexdigest(), frame_list)


class Files:
    """A cache of files by their caller and digest. Any may be evicted, and a name then leads nowhere.

    Callers share no file: an id that outlived its file would come back when another caller sent the same bytes.
    """

    def __init__(self, memory_bytes: int) -> None:
        self.files: Shelf[tuple[str, str], Sized] = Shelf("files", memory_bytes)
        self.names: Shelf[bytes, FileRef] = Shelf("names", memory_bytes)

    def get(self, scope: Scope, digest: str) -> LoadedMedia | None:
        return found.value if (found := self.files.get((scope.caller, digest))) else None

    def keep(self, scope: Scope, file: LoadedMedia) -> None:
        self.files.keep((scope.caller, file.digest), Sized(file, _ENTRY_BYTES + len(file.data)))

    def digest_of(self, scope: Scope, uuid: str) -> str:
        """The digest of the file that the id last came with, if it is known."""
        return name.digest if (name := self.names.get(scope.key("id", uuid))) else ""

    def bind_id(self, scope: Scope, uuid: str, file: LoadedMedia) -> None:
        """Makes the id lead to the file. Does nothing if the call names no caller, or callers would share ids."""
        if scope.caller:
            self.keep(scope, file)
            self.names.keep(scope.key("id", uuid), FileRef(file.digest))

    def unbind_id(self, scope: Scope, uuid: str) -> None:
        self.names.pop(scope.key("id", uuid), None)

    def by_url(self, scope: Scope, modality: Modality, url: str) -> tuple[LoadedMedia | None, Freshness | None]:
        name = self.names.get(scope.key(modality, url))
        return (self.get(scope, name.digest), name.freshness) if name else (None, None)

    def bind_url(self, scope: Scope, url: str, file: LoadedMedia, freshness: Freshness | None) -> None:
        """Makes the URL lead to the file. Without `freshness`, it is kept only for a resume of its request."""
        self.keep(scope, file)
        if freshness:
            self.names.keep(scope.key(file.modality, url), FileRef(file.digest, freshness))
        else:
            self.names.pop(scope.key(file.modality, url), None)
