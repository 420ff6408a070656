"""The router's metrics by model. Only names that workers have given become labels, never a caller's."""

import time

from pdserve.router.fleet.pool import Pool
from pdserve.router.reporting.access_log import Visit
from pdserve.router.reporting.metrics import Metrics

# Adapters come and go for as long as a router runs.
_MOST_MODELS = 256


class ModelMetrics:
    """Counts each request, as it ends, under the model that it was for."""

    def __init__(self, metrics: Metrics, pool: Pool) -> None:
        self._metrics = metrics
        self._pool = pool
        self._labels: set[str] = set()
        self._last_known: dict[str, str] = {}

    def own_name(self, visit: Visit) -> str:
        """Of the model that it asked for by any of its names, or by none. Empty if there is no such model."""
        if (asked := visit.model) is None:
            return ""
        name = next((answer.model for answer in visit.answers if answer.model), "") or self._look_up(asked)
        if name and (asked in self._last_known or len(self._last_known) < 4 * _MOST_MODELS):
            self._last_known[asked] = name
        # When a model's workers are gone, its failures must still count as its own.
        return name or self._last_known.get(asked, "")

    def _look_up(self, asked: str) -> str:
        if not asked:
            return self._pool.models.default()
        for info in (member.worker.info for member in self._pool.members if member.worker):
            if asked in info.model_names:
                return info.model_names[0]
            if asked in info.adapters:
                return asked
        return ""

    def count(self, visit: Visit, model: str) -> None:
        if model and len(self._labels) < _MOST_MODELS:
            self._labels.add(model)
        label = model if model in self._labels else "other" if model else "unknown"
        self._metrics.model_requests.labels(label, visit.outcome).inc()
        if visit.first_token_seconds is not None:
            self._metrics.model_first_token.labels(label).observe(visit.first_token_seconds)
        if visit.answers and visit.outcome == "ok":
            self._metrics.model_whole.labels(label).observe(time.monotonic() - visit.began)
        for answer in visit.answers:
            if answer.legs:
                self._metrics.model_queue.labels(label).observe(answer.queue_seconds)
        if finished := [answer.usage for answer in visit.answers if not answer.open]:
            for kind in ("prompt", "cached", "completion"):
                self._metrics.model_tokens.labels(label, kind).inc(
                    sum(getattr(usage, f"{kind}_tokens") for usage in finished)
                )
