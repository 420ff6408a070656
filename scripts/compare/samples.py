"""Every round's figures, by figure and by stack."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Samples:
    """What a run has measured so far."""

    values: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def add(self, stack: str, figures: Mapping[str, float]) -> None:
        for figure, value in figures.items():
            self.values.setdefault(figure, {}).setdefault(stack, []).append(value)

    def rounds(self, figure: str, stack: str) -> list[float]:
        return self.values.get(figure, {}).get(stack, [])

    def median(self, figure: str, stack: str) -> float | None:
        return statistics.median(rounds) if (rounds := self.rounds(figure, stack)) else None

    def as_json(self) -> dict[str, Any]:
        return {
            figure: {
                stack: {"median": statistics.median(rounds), "min": min(rounds), "max": max(rounds), "rounds": rounds}
                for stack, rounds in stacks.items()
            }
            for figure, stacks in self.values.items()
        }
