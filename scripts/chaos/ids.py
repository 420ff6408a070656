"""Requests that give media ids new files, and requests that name them. An older file gives a wrong answer."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from scripts.chaos import workload
from scripts.chaos.workload import Case

_SHARE_WITH_NEW_FILES = 0.3
_ANSWERED = ("right", "tie")


@dataclass
class _Owner:
    """A caller that has ids of its own, and one request at a time."""

    name: str
    case: Case | None = None
    """The case whose files this caller's ids name, or None if that is not known, as after a cancelled request."""
    changes: int = 0


def _parts(case: Case) -> list[dict[str, Any]]:
    content = case.body["messages"][0]["content"] if "messages" in case.body else ()
    return [part for part in content if isinstance(part, dict)]


def _messages(case: Case, owner: _Owner, with_files: bool) -> list[dict[str, Any]]:
    def named(number: int, part: dict[str, Any]) -> dict[str, Any]:
        kind = part["type"]
        return (
            part if kind == "text" else {**(part if with_files else {"type": kind}), "uuid": f"{owner.name} {number}"}
        )

    return [{"role": "user", "content": [named(*each) for each in enumerate(_parts(case))]}]


class Ids:
    def __init__(self, cases: Sequence[Case], owners: int, rng: random.Random) -> None:
        self.counts: Counter[str] = Counter()
        self.idle = [_Owner(f"owner {number}") for number in range(owners)]
        self._cases = [case for case in cases if any(part["type"] != "text" for part in _parts(case))]
        self._rng = rng

    async def send(self, session: aiohttp.ClientSession, url: str) -> str:
        """Sends a request with media ids through `workload.send`. Only one that brings no files may miss."""
        rng = self._rng
        owner = self.idle.pop(rng.randrange(len(self.idle)))
        brings = owner.case is None or rng.random() < _SHARE_WITH_NEW_FILES
        case = owner.case if owner.case and not brings else rng.choice(self._cases)
        messages = _messages(case, owner, brings)
        outcome = await workload.send(session, url, case, rng, messages=messages, cache_salt=None)
        if brings:
            owner.case = case if outcome in _ANSWERED else None
            owner.changes += 1
            self.counts["given a file"] += 1
        elif outcome == "miss":
            owner.case = None
            self.counts["missed"] += 1
        elif outcome in _ANSWERED:
            self.counts["found after a change" if owner.changes > 1 else "found"] += 1
        self.idle.append(owner)
        return "lost: a miss, although the request brought its files" if brings and outcome == "miss" else outcome

    def were_tried(self) -> bool:
        """Whether ids were found more often than missed. A fleet that always missed would never be wrong."""
        if not (tried := self.counts["found after a change"] > self.counts["missed"]):
            print("media ids missed more often than they were found after a change, which fails the run")
        return tried
