"""The order in which waiting requests are admitted."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

# So that nothing starves, the longest waiter gets one turn in this many once it is overdue.
_TURNS = 8


@dataclass(order=True)
class _Entry(Generic[T]):
    rank: tuple[bool, int, int, int]
    item: T = field(compare=False)
    tenant: int = field(compare=False)
    since: float = field(compare=False)


class FairQueue(Generic[T]):
    """Resumes come first, then lower priorities. Within a priority, tenants take turns, weighted by `cost`."""

    def __init__(self, overdue_seconds: float) -> None:
        self._overdue_seconds = overdue_seconds
        self._numbers = itertools.count()
        self._ranked: list[_Entry[T]] = []
        self._by_age: dict[T, _Entry[T]] = {}
        # Each entry is stamped with the cost that its tenant will have been served by then, counted from `_served`.
        self._stamps: dict[tuple[bool, int, int], dict[T, int]] = {}
        self._served: dict[tuple[bool, int], int] = {}
        self._classes: Counter[tuple[bool, int]] = Counter()
        self._passed_over = 0

    def __len__(self) -> int:
        return len(self._ranked)

    def __contains__(self, item: T) -> bool:
        return item in self._by_age

    def add(self, item: T, *, resume: bool, priority: int, tenant: int, cost: int, now: float) -> None:
        kind = (not resume, priority)
        own = self._stamps.setdefault((*kind, tenant), {})
        own[item] = stamp = max(self._served.get(kind, 0), next(reversed(own.values()), 0)) + cost
        self._classes[kind] += 1
        self._by_age[item] = entry = _Entry((*kind, stamp, next(self._numbers)), item, tenant, now)
        bisect.insort(self._ranked, entry)

    def remove(self, item: T, admitted: bool) -> None:
        if admitted:
            self._passed_over = 0 if item == next(iter(self._by_age)) else self._passed_over + 1
        entry = self._by_age.pop(item)
        place = bisect.bisect_left(self._ranked, entry)
        del self._ranked[place]
        kind, own = entry.rank[:2], (*entry.rank[:2], entry.tenant)
        if admitted:
            self._served[kind] = max(self._served.get(kind, 0), entry.rank[2])
        del self._stamps[own][item]
        if not self._stamps[own]:
            del self._stamps[own]
        self._classes[kind] -= 1
        if not self._classes[kind]:
            del self._classes[kind]
            self._served.pop(kind, None)

    def in_turn(self, now: float) -> Iterator[T]:
        """The items in the order of admission. The iterator is void once the queue changes."""
        oldest = next(iter(self._by_age.values()), None)
        due = (
            oldest
            if oldest and self._passed_over >= _TURNS - 1 and now - oldest.since >= self._overdue_seconds
            else None
        )
        for entry in self._ranked:
            if due and entry.rank[0]:
                yield due.item
                due = None
            yield entry.item

    def first(self) -> T:
        return self._ranked[0].item

    def oldest_first(self) -> Iterator[T]:
        return iter(self._by_age)

    def last_first(self) -> Iterator[T]:
        return (entry.item for entry in reversed(self._ranked))
