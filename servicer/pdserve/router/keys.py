"""The keys that callers present, and what each stands for once it has been checked."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdserve.runtime import text
from pdserve.transport.file_watch import Watched
from pdserve_engine.errors import Kind, ServeError, SetupError

logger = logging.getLogger(__name__)

_LINE = re.compile(r"([!-~]+)(?:[ \t]+name=([\w.@/-]{1,64}))?", re.ASCII)


@dataclass(frozen=True)
class Key:
    """Stands for a key without revealing it. It is the same on every router, and after every reload."""

    name: str
    """For logs."""
    digest: str
    """Names its tenant on the workers. Keys that were given one name have one digest."""

    @property
    def tenant(self) -> int:
        return int(self.digest[:15], 16)


def _digest(secret: str, kind: str = "caller") -> str:
    return hashlib.sha256(f"pdserve {kind} {secret}".encode(errors="replace")).hexdigest()[:32]


NOBODY = Key("", _digest(""))


def _read(lines: str) -> tuple[dict[str, str], list[int]]:
    """Each key in order, with its name or with "", and the numbers of the lines that are malformed."""
    names: dict[str, str] = {}
    malformed = []
    for number, line in enumerate(map(str.strip, lines.splitlines()), 1):
        if match := not line.startswith("#") and _LINE.fullmatch(line):
            names[match[1]] = names.get(match[1]) or match[2] or ""
        elif line and not line.startswith("#"):
            malformed.append(number)
    return names, malformed


def parse(lines: str, source: str) -> dict[str, str]:
    """Each key in order, with its name or with ""."""
    problem = f"{source} must hold API keys, one to a line, in ASCII and with no spaces"
    names, malformed = _read(lines)
    if malformed:
        raise SetupError(f"{problem}; line {malformed[0]} is neither KEY nor KEY name=NAME")
    if not names:
        raise SetupError(problem)
    return names


def _key(secret: str, name: str) -> Key:
    digest = _digest(name, "tenant") if name else _digest(secret)
    return Key(name or f"key-{digest[:8]}", digest)


class Keys:
    """The keys that open something: some that are fixed, and those that a file holds now."""

    def __init__(self, what: str, fixed: Iterable[str], names: Mapping[str, str], file: Path | None) -> None:
        self._what = what
        self._fixed = {secret: names.get(secret, "") for secret in fixed}
        self._file = file
        self._secrets: Iterable[str] = ()
        """Those of the file, as it was when it last had a whole key at its end."""
        self.required = bool(self._fixed or file)
        self._watched = Watched(f"{what}s", [file] if file else [], self._load, self._reload)

    def _by_digest(self, stored: Mapping[str, str]) -> dict[str, tuple[int, Key]]:
        keys = {**self._fixed, **stored}.items()
        return {_digest(secret): (place, _key(secret, name)) for place, (secret, name) in enumerate(keys)}

    def _load(self) -> dict[str, tuple[int, Key]]:
        self._secrets = stored = parse(text.read(self._file), str(self._file)) if self._file else {}
        return self._by_digest(stored)

    def _reload(self, contents: Sequence[bytes | None]) -> dict[str, tuple[int, Key]]:
        """Takes whatever keys the file still holds. Keeping the old ones would keep a key that was withdrawn."""
        data = contents[0] or b""
        lines = data.decode(json.detect_encoding(data), errors="replace")
        stored, malformed = _read(lines)
        last = lines.rpartition("\n")[2]
        # The start of a key is easier to guess than the key, so it must not become one.
        if last in stored and last not in self._secrets and any(each.startswith(last) for each in self._secrets):
            del stored[last]
            malformed.append(len(lines.splitlines()))
        elif stored:
            self._secrets = stored
        if malformed:
            logger.error("leaving out malformed %ss", self._what, extra={"file": str(self._file), "lines": malformed})
        if not stored:
            logger.error("the file of %ss is missing or has none", self._what, extra={"file": str(self._file)})
        return self._by_digest(stored)

    async def follow(self) -> None:
        if self._file:
            await self._watched.follow()

    def check(self, headers: Mapping[str, Any]) -> Key:
        if not self.required:
            return NOBODY
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Digests are compared, so the time that it takes says nothing of a key.
        known = self._watched.value
        found = [known[digest] for each in offered if each and (digest := _digest(each.strip())) in known]
        if not found:
            raise ServeError(Kind.UNAUTHENTICATED, f"the {self._what} is missing or wrong")
        return min(found, key=lambda each: each[0])[1]
