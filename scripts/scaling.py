"""Draws docs/scaling.png: what `pdserve plan` predicts for one kind of traffic on 8 to 256 workers."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from pdserve.contract.speeds import Speeds
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import FleetLayout, GoodputLimits, Prediction, predict
from pdserve.tools.plan.workload import PlannedRequest, Workload

_WORKERS = (8, 16, 32, 64, 128, 256)
_MACHINE = Machine(Speeds(0.005, 4e-5, 0, 0.01, 1e-4, 0.03, 0))
# Plain servers get short steps, as anyone would set who cares about gaps.
_PLAIN = dataclasses.replace(_MACHINE, step_tokens=2048)
_PROMPTS, _OUTPUT_TOKENS = (8000, 400, 400, 400), 200
_RATE_PER_WORKER, _SECONDS, _LEAST_REQUESTS = 5, 12, 4000
_PANELS: dict[str, Callable[[Prediction], float]] = {
    "First token, p99": lambda each: each.first_token_ms.p99,
    "A request's longest gap, p90": lambda each: each.longest_gap_ms.p90,
    "Whole request, mean": lambda each: each.request_ms.mean,
}


def _predictions(workers: int) -> dict[str, Prediction]:
    rate, prefill = _RATE_PER_WORKER * workers, workers * 5 // 8
    numbers = range(max(_LEAST_REQUESTS, rate * _SECONDS))
    requests = [PlannedRequest.unique(n, _PROMPTS[n % len(_PROMPTS)], _OUTPUT_TOKENS, 0) for n in numbers]
    layouts = {
        "plain servers": (FleetLayout(0, workers, "plain"), _PLAIN),
        "split": (FleetLayout(prefill, workers - prefill, "split"), _MACHINE),
        "auto": (FleetLayout(prefill, workers - prefill, "auto"), _MACHINE),
    }
    workload, limits = Workload.at_rate(requests, rate), GoodputLimits(2000, 100)
    return {name: predict(workload, layout, machine, limits) for name, (layout, machine) in layouts.items()}


def main() -> None:
    found = [_predictions(workers) for workers in _WORKERS]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    figure.suptitle("Simulated, with stated speeds. Nothing here was measured.")
    for axes, (title, pick) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for name in found[0]:
            values = [pick(each[name]) for each in found]
            axes.plot(list(map(str, _WORKERS)), values, marker="o", label=name)
            print(f"{title}, {name}: {[round(value) for value in values]}")
        axes.set(title=title, xlabel="workers", ylabel="milliseconds", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "scaling.png", dpi=90)


if __name__ == "__main__":
    main()
