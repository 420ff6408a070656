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

_SECRET = re.compile(r"[!-~]+")
_COUNT = r"[1-9]\d{0,14}"
_VALUES = {
    "name": r"[\w.@/-]{1,64}",
    "requests-per-minute": _COUNT,
    "tokens-per-minute": _COUNT,
    "open-requests": _COUNT,
    "best-priority": r"-?\d{1,15}",
}


@dataclass(frozen=True)
class Terms:
    """What a key's line says after the key."""

    name: str = ""
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    open_requests: int | None = None
    best_priority: int | None = None


@dataclass(frozen=True)
class Key:
    """Stands for a key without revealing it. It is the same on every router, and after every reload."""

    name: str
    """Names its tenant in logs and metrics."""
    digest: str
    """Names its tenant on the workers. Keys that were given one name have one digest."""
    terms: Terms = Terms()

    @property
    def tenant(self) -> int:
        return int(self.digest[:15], 16)


def _digest(secret: str, kind: str = "caller") -> str:
    return hashlib.sha256(f"pdserve {kind} {secret}".encode(errors="replace")).hexdigest()[:32]


NOBODY = Key("", _digest(""))


def _read_line(line: str) -> tuple[str, dict[str, Any]] | None:
    secret, *words = re.split(r"[ \t]+", line)
    given = dict(word.partition("=")[::2] for word in words)
    are_known = all(term in _VALUES and re.fullmatch(_VALUES[term], value, re.ASCII) for term, value in given.items())
    if not (_SECRET.fullmatch(secret) and are_known and len(given) == len(words)):
        return None
    return secret, {term.replace("-", "_"): value if term == "name" else int(value) for term, value in given.items()}


def _read(lines: str) -> tuple[dict[str, Terms], list[int]]:
    """Each key in order, with its terms, and the numbers of the lines that are malformed."""
    terms: dict[str, dict[str, Any]] = {}
    malformed = []
    for number, line in enumerate(map(str.strip, lines.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if read := _read_line(line):
            terms[read[0]] = read[1] | terms.get(read[0], {})
        else:
            malformed.append(number)
    return {secret: Terms(**given) for secret, given in terms.items()}, malformed


def parse(lines: str, source: str) -> dict[str, Terms]:
    """Each key in order, with its terms."""
    problem = f"{source} must hold API keys, one to a line, in ASCII and with no spaces"
    terms, malformed = _read(lines)
    if malformed:
        limits = ", ".join(f"{term}=N" for term in _VALUES if term != "name")
        advice = f"a key may also have {limits}, each once, and all but the last above 0"
        raise SetupError(f"{problem}; line {malformed[0]} is neither KEY nor KEY name=NAME; {advice}")
    if not terms:
        raise SetupError(problem)
    return terms


def _key(secret: str, terms: Terms) -> Key:
    digest = _digest(terms.name, "tenant") if terms.name else _digest(secret)
    return Key(terms.name or f"key-{digest[:8]}", digest, terms)


class Keys:
    """The keys that open something: some that are fixed, and those that a file holds now."""

    def __init__(self, what: str, fixed: Iterable[str], terms: Mapping[str, Terms], file: Path | None) -> None:
        self._what = what
        self._fixed = {secret: terms.get(secret, Terms()) for secret in fixed}
        self._file = file
        self._secrets: Iterable[str] = ()
        """The keys of the file, as it was when it last had a whole key at its end."""
        self.tenants = 0
        self.required = bool(self._fixed or file)
        self._watched = Watched(f"{what}s", [file] if file else [], self._load, self._reload)

    def _by_digest(self, stored: Mapping[str, Terms]) -> dict[str, tuple[int, Key]]:
        keys = {**self._fixed, **stored}.items()
        known = {_digest(secret): (place, _key(secret, terms)) for place, (secret, terms) in enumerate(keys)}
        self.tenants = len({key.digest for _, key in known.values()})
        return known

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

    def reload_now(self) -> None:
        self._watched.reload_now()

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
