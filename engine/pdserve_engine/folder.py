"""A cache of files that several processes share. It is bounded, evicts the least recently used, and checks each read.

A file has its data, and then a checksum that also covers its name. Nothing is synced: what a crash tears is a miss.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import secrets
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)

FORMAT = 1
"""The format's version is part of every file's name, so the files of another version are never read, and age out."""

Buffer = bytes | bytearray | memoryview

_CHECK_BYTES, _COUNT_BYTES, _PAGE_BYTES = 4, 8, 4096
# Eviction lists every file, so it frees this share of the size at once.
_FREED_SHARE = 0.1
_WARNING_SECONDS = 60


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _checksum(path: Path, data: Buffer) -> bytes:
    return zlib.crc32(data, zlib.crc32(path.name.encode())).to_bytes(_CHECK_BYTES)


class Folder:
    """The cache's methods block. Only `prepare` raises: to the others, any fault of the disk is a miss."""

    def __init__(self, path: str, size: int, namespace: str) -> None:
        """Files are found only under the `namespace` that they were written with. All of them share `size`."""
        self.size = size
        self._root = Path(path, "pdserve-kv")
        self._namespace = f"{FORMAT} {namespace} ".encode()
        self._warned_at = -float("inf")

    def prepare(self) -> str:
        """Makes the folder and fits it to its size. Returns an id that all who can read each other's files share."""
        with self._account() as account:
            self._evict(account, self.size)
            with open(self._root / "id", "r+b", opener=_private) as file:
                if not (name := file.read()):
                    file.write(name := secrets.token_bytes(16))
        return hashlib.sha256(self._namespace + name).hexdigest()[:16]

    def _path(self, key: bytes) -> Path:
        name = hashlib.sha256(self._namespace + key).hexdigest()
        return self._root / name[:2] / name[2:]

    @contextlib.contextmanager
    def _missing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            if time.monotonic() - self._warned_at > _WARNING_SECONDS:
                self._warned_at = time.monotonic()
                logger.warning("--kv-cache-dir fails, which counts as a miss: %s", error)

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._path(key))

    def touch(self, key: bytes, used_at: float) -> bool:
        """Sets the time of a file's last use, and returns whether the file is there."""
        with self._missing_on_failure():
            os.utime(self._path(key), (used_at, used_at))
            return True
        return False

    def read(self, key: bytes) -> bytearray | None:
        with self._missing_on_failure():
            data = bytearray(max(0, min(self.size, self._path(key).stat().st_size - _CHECK_BYTES)))
            if self.read_into(key, memoryview(data)):
                self.touch(key, time.time())
                return data
        return None

    def read_into(self, key: bytes, target: memoryview) -> bool:
        """Returns whether `target` now holds the file's data. A damaged file is removed."""
        path = self._path(key)
        with self._missing_on_failure(), path.open("rb") as file:
            if file.readinto(target) == len(target) and file.read(_CHECK_BYTES + 1) == _checksum(path, target):
                return True
            path.unlink()
            raise OSError(f"{path} was damaged, and has been removed")
        return False

    def write(self, key: bytes, data: Buffer, used_at: float | None = None) -> bool:
        path, size = self._path(key), len(data) + _CHECK_BYTES
        if _on_disk(size) > self.size * (1 - _FREED_SHARE):
            return False
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
        with self._missing_on_failure(), contextlib.ExitStack() as stack:
            with self._account() as account:
                if (used := self._count(account) + _on_disk(size)) > self.size:
                    used = self._evict(account, int(self.size * (1 - _FREED_SHARE)) - _on_disk(size)) + _on_disk(size)
                os.pwrite(account, used.to_bytes(_COUNT_BYTES), 0)
                path.parent.mkdir(0o700, exist_ok=True)
                stack.callback(partial.unlink, missing_ok=True)
                file = stack.enter_context(open(partial, "wb", opener=_private))
                file.truncate(size)  # An eviction then counts it in full, also if its writer is killed.
            file.writelines((data, _checksum(path, data)))
            file.close()
            with self._account():  # An eviction would overlook a file that changes its name while it is listed.
                partial.rename(path)
                return self.touch(key, used_at or time.time())
        return False

    def used(self) -> int:
        with self._missing_on_failure():
            return min(self.size, int.from_bytes((self._root / "used").read_bytes()))
        return 0

    def clear(self) -> bool:
        """Returns False if the disk fails."""
        with self._missing_on_failure(), self._account() as account:
            self._evict(account, 0)
            return True
        return False

    @contextlib.contextmanager
    def _account(self) -> Iterator[int]:
        """Locks the file that counts the folder's bytes. The lock ends with its process."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        with open(self._root / "used", "r+b", buffering=0, opener=_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file.fileno()

    def _count(self, account: int) -> int:
        """An upper bound on the folder's bytes. If the count has been lost, the files are counted again."""
        count = os.pread(account, _COUNT_BYTES, 0)
        return int.from_bytes(count) if len(count) == _COUNT_BYTES else self._evict(account, self.size)

    def _files(self) -> Iterator[tuple[float, int, str]]:
        for shard in self._root.glob("??/"):
            for entry in filter(os.DirEntry.is_file, os.scandir(shard)):
                with contextlib.suppress(FileNotFoundError):
                    yield (found := entry.stat()).st_mtime, _on_disk(found.st_size), entry.path

    def _evict(self, account: int, most: int) -> int:
        """Removes the oldest files until the rest take at most `most` bytes, and returns what they take."""
        files = sorted(self._files(), reverse=True)
        used = sum(size for _, size, _ in files)
        while used > most and files:
            _, size, path = files.pop()
            with contextlib.suppress(PermissionError):  # Another user's file stays, and takes its room.
                Path(path).unlink(missing_ok=True)
                used -= size
        os.pwrite(account, used.to_bytes(_COUNT_BYTES), 0)
        return used
