"""Draws docs/scaling.png: the load that `pdserve plan` finds for four workers, by the limit on gaps."""

import multiprocessing
from pathlib import Path

from matplotlib.figure import Figure

from pdserve.contract.speeds import Speeds
from pdserve.tools.plan import capacity
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import FleetLayout, GoodputLimits
from pdserve.tools.plan.workload import PlannedRequest, Workload

_WORKERS, _PREFILLS, _GAPS_MS = 4, 3, (25, 50, 100, 250)
# These are about the emulated H100's. A picture's encoder takes it whole, so no step size can shorten that.
_MACHINE = Machine(Speeds(0.002, 2.9e-5, 0.04, 0.0074, 1e-4, 0.018, 0.05))
# Each kind of request has its prompt's tokens, its answer's, and its new pictures.
_TRAFFIC = {
    "Text: prompts of 8,000 and 400 tokens": ((8000, 32, 0), (400, 200, 0)),
    "The same, with a new picture in each long prompt": ((8000, 32, 1), (400, 200, 0)),
}
_LAYOUTS = (
    FleetLayout(0, _WORKERS, "plain"),
    FleetLayout(_PREFILLS, _WORKERS - _PREFILLS, "split"),
    FleetLayout(_PREFILLS, _WORKERS - _PREFILLS, "auto"),
)


def _sustained(traffic: str, gap_ms: int, layout: FleetLayout) -> float:
    kinds = _TRAFFIC[traffic]
    workload = Workload.at_rate([PlannedRequest.unique(number, *kind) for number, kind in enumerate(kinds)], 1)
    return capacity.rate(workload, layout, _MACHINE, GoodputLimits(2000, gap_ms)).sustained_requests_per_second


def main() -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    figure.suptitle(f"The load that {_WORKERS} workers sustain. Simulated, with stated speeds: nothing was measured.")
    with multiprocessing.get_context("spawn").Pool() as pool:
        for axes, traffic in zip(figure.subplots(1, len(_TRAFFIC), sharey=True), _TRAFFIC, strict=True):
            for layout, marker in zip(_LAYOUTS, "sox", strict=True):
                rates = pool.starmap(_sustained, [(traffic, gap, layout) for gap in _GAPS_MS], chunksize=1)
                axes.plot(list(map(str, _GAPS_MS)), rates, marker=marker, markersize=8, label=str(layout))
                print(f"{traffic}, {layout}: {[round(rate, 1) for rate in rates]}", flush=True)
            axes.set(title=traffic, xlabel="the longest gap allowed between tokens, ms")
            axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="requests per second", ylim=(0, None))
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "scaling.png", dpi=90)


if __name__ == "__main__":
    main()
