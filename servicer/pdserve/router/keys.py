"""The keys that callers present, and what each stands for once it has been checked."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pdserve import text
from pdserve.reloading import Watched
from pdserve_engine.errors import Kind, ServeError, SetupError

_LINE = re.compile(r"([!-~]+)(?:[ \t]+name=([\w.@/-]{1,64}))?", re.ASCII)


@dataclass(frozen=True)
class Key:
    """Stands for a key without revealing it. It is the same on every router, and after every reload."""

    name: str
    """For logs."""
    digest: str
    """For the workers, which keep each caller's media apart by it."""

    @property
    def tenant(self) -> int:
        return int(self.digest[:15], 16)


def _digest(secret: str) -> str:
    return hashlib.sha256(f"pdserve caller {secret}".encode(errors="replace")).hexdigest()[:32]


NOBODY = Key("", _digest(""))


def parse(lines: str, source: str) -> dict[str, str]:
    """Each key in order, with its name or with ""."""
    problem = f"{source} must hold API keys, one to a line, in ASCII and with no spaces"
    names: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, lines.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := _LINE.fullmatch(line)):
            raise SetupError(f"{problem}; line {number} is neither KEY nor KEY name=NAME")
        names[match[1]] = names.get(match[1]) or match[2] or ""
    if not names:
        raise SetupError(problem)
    return names


def _by_digest(names: Mapping[str, str]) -> dict[str, tuple[int, Key]]:
    digests = {_digest(secret): name for secret, name in names.items()}
    return {
        digest: (place, Key(name or f"key-{digest[:8]}", digest))
        for place, (digest, name) in enumerate(digests.items())
    }


class Keys:
    """The keys that open something: some that are fixed, and those that a file holds now."""

    def __init__(self, what: str, fixed: Iterable[str], names: Mapping[str, str], file: Path | None) -> None:
        self._what = what
        self._fixed = {secret: names.get(secret, "") for secret in fixed}
        self._file = file
        self._secrets: Iterable[str] = ()
        self.required = bool(self._fixed or file)
        self._watched = Watched(f"{what}s", [file] if file else [], self._load)

    def _load(self) -> dict[str, tuple[int, Key]]:
        if self._file is None:
            return _by_digest(self._fixed)
        stored = parse(lines := text.read(self._file), str(self._file))
        last = lines.splitlines(keepends=True)[-1]
        # The start of a key is easier to guess than the key, so it must not become one.
        if last not in self._secrets and any(secret.startswith(last) for secret in self._secrets):
            raise SetupError(f"{self._file} ends in the middle of a key")
        self._secrets = stored
        return _by_digest(self._fixed | stored)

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
