"""The media files that a worker keeps, and the names that lead to them: callers' ids, and URLs."""

import hashlib
from typing import NamedTuple

from msgspec import Struct

from pdserve.worker.media.http_cache import Terms
from pdserve_engine.memory import Shelf, Sized
from pdserve_engine.types import LoadedMedia, Modality

# What Python spends on an entry's objects.
_ENTRY_BYTES = 512


class Scope(NamedTuple):
    """Whose names they are."""

    caller: str
    cache_salt: str

    def key(self, *name: str) -> bytes:
        return hashlib.sha256(ascii((*self, *name)).encode()).digest()


class Name(Struct, frozen=True):
    """What an id or a URL leads to."""

    digest: str
    terms: Terms | None = None
    """For a URL."""
    holder: str = ""
    """For an id in the `Directory`: the worker that was given the file."""
    file_bytes: int = 0

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + (len(self.terms.etag) + len(self.terms.last_modified) if self.terms else 0)


def loaded(modality: Modality, data: bytes, frame_list: bool = False) -> LoadedMedia:
    digest = hashlib.sha256(f"{modality} {frame_list} ".encode())
    digest.update(data)
    return LoadedMedia(modality, data, digest.hexdigest(), frame_list)


class Files:
    """Files by their caller and digest. Any may be evicted, and a name then leads nowhere.

    Callers share no file: an id that outlived its file would come back when another caller sent the same bytes.
    """

    def __init__(self, memory_bytes: int) -> None:
        self.files: Shelf[tuple[str, str], Sized] = Shelf("files", memory_bytes)
        self.names: Shelf[bytes, Name] = Shelf("names", memory_bytes)

    def get(self, scope: Scope, digest: str) -> LoadedMedia | None:
        return found.value if (found := self.files.get((scope.caller, digest))) else None

    def keep(self, scope: Scope, file: LoadedMedia) -> None:
        self.files.keep((scope.caller, file.digest), Sized(file, _ENTRY_BYTES + len(file.data)))

    def named(self, scope: Scope, uuid: str) -> str:
        """The digest of the file that the id last came with, if it is known."""
        return name.digest if (name := self.names.get(scope.key("id", uuid))) else ""

    def give_id(self, scope: Scope, uuid: str, file: LoadedMedia) -> None:
        """A router that does not tell its callers apart would mix up their ids."""
        if scope.caller:
            self.keep(scope, file)
            self.names.keep(scope.key("id", uuid), Name(file.digest))

    def take_id(self, scope: Scope, uuid: str) -> None:
        self.names.pop(scope.key("id", uuid), None)

    def by_url(self, scope: Scope, modality: Modality, url: str) -> tuple[LoadedMedia, Name] | None:
        name = self.names.get(scope.key(modality, url))
        return (file, name) if name and (file := self.get(scope, name.digest)) else None

    def give_url(self, scope: Scope, url: str, file: LoadedMedia, terms: Terms | None) -> None:
        """Without `terms`, the file is kept only for a resume of the request that fetched it."""
        self.keep(scope, file)
        if terms:
            self.names.keep(scope.key(file.modality, url), Name(file.digest, terms))
        else:
            self.names.pop(scope.key(file.modality, url), None)
