"""The order in which waiting requests are admitted."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# So that nothing starves, the longest waiter gets one turn in this many once it is overdue.
_TURNS = 8


class Place(NamedTuple):
    """All that decides a request's turn, besides its arrival."""

    tenant: str = ""
    priority: int = 0
    """Orders it among all tenants' requests."""
    own_priority: int = 0
    """Orders it among those of its tenant that have the same `priority`."""
    resume: bool = False


@dataclass(order=True)
class _Entry(Generic[T]):
    own_priority: int
    number: int
    item: T = field(compare=False)
    place: Place = field(compare=False)
    since: float = field(compare=False)

    @property
    def rank(self) -> tuple[bool, int]:
        return not self.place.resume, self.place.priority


class FairQueue(Generic[T]):
    """Resumes come first, then lower priorities. Within a priority, the tenant that has had the least work is next."""

    def __init__(self, overdue_seconds: Callable[[], float]) -> None:
        self._overdue_seconds = overdue_seconds
        self._numbers = itertools.count()
        self._by_age: dict[T, _Entry[T]] = {}
        self._ranks: list[tuple[bool, int]] = []
        self._lines: dict[tuple[bool, int], dict[str, list[_Entry[T]]]] = {}
        """For each rank, each tenant's entries in order."""
        self._places: Counter[str] = Counter()
        self._served: dict[str, float] = {}
        """The work that each tenant has had since the queue was last empty."""
        self._floor = 0.0
        """The least work of any tenant in line at the last turn. Nobody counts as less, so idling saves up no turns."""
        self._passed_over = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def __contains__(self, item: T) -> bool:
        return item in self._by_age

    def add(self, item: T, place: Place, now: float) -> None:
        self._by_age[item] = entry = _Entry(place.own_priority, next(self._numbers), item, place, now)
        if entry.rank not in self._lines:
            bisect.insort(self._ranks, entry.rank)
        bisect.insort(self._lines.setdefault(entry.rank, {}).setdefault(place.tenant, []), entry)
        self._places[place.tenant] += 1

    def remove(self, item: T, admitted: bool) -> None:
        entry, is_oldest = self._by_age[item], item == next(iter(self._by_age))
        tenant, lines = entry.place.tenant, self._lines[entry.rank]
        if admitted:
            self._passed_over = 0 if is_oldest else self._passed_over + 1
            self._floor = min(map(self._had, lines))
        del self._by_age[item], lines[tenant][bisect.bisect_left(lines[tenant], entry)]
        self._places[tenant] -= 1
        if not self._places[tenant]:
            del self._places[tenant]
        if not lines[tenant]:
            del lines[tenant]
        if not lines:
            del self._lines[entry.rank], self._ranks[bisect.bisect_left(self._ranks, entry.rank)]
        if not self._by_age:
            self._served, self._floor = {}, 0

    def _had(self, tenant: str) -> float:
        return max(self._floor, self._served.get(tenant, 0))

    def charge(self, tenant: str, work: float) -> None:
        """Work counts only while somebody waits."""
        if self._by_age:
            self._served[tenant] = self._had(tenant) + work

    def in_turn(self, now: float) -> Iterator[T]:
        """The item that is next, and then those that might be after it. The iterator is void once the queue changes."""
        oldest = next(iter(self._by_age.values()), None)
        is_due = oldest and self._passed_over >= _TURNS - 1 and now - oldest.since >= self._overdue_seconds()
        for rank in self._ranks:
            if oldest and is_due and rank[0]:
                is_due = False
                yield oldest.item
            lines = self._lines[rank]
            fairest = sorted(lines, key=lambda tenant: (self._had(tenant), lines[tenant][0].number))
            for row in itertools.zip_longest(*(lines[tenant] for tenant in fairest)):
                yield from (entry.item for entry in row if entry)

    def best_priority(self) -> int:
        return self._ranks[0][1]

    def oldest_first(self) -> Iterator[T]:
        return iter(self._by_age)

    def most_expendable_first(self, newcomer: str, limit: int) -> Iterator[T]:
        """The items to drop, from the back of the tenant that has the most places. In a tie, the newcomer's go first.
        A tenant that is within its share of `limit` loses none."""
        greedy = [tenant for tenant, places in self._places.items() if places > limit // len(self._places)]
        for tenant in sorted(greedy, key=lambda each: (-self._places[each], each != newcomer)):
            for rank in reversed(self._ranks):
                yield from (entry.item for entry in reversed(self._lines[rank].get(tenant, ())))
