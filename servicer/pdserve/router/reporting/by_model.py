"""The router's metrics by model. Only names that workers have given become labels, never a caller's."""

import time
from collections.abc import Callable

from pdserve.router.reporting.access_log import RequestRecord
from pdserve.router.reporting.metrics import RouterMetrics

# Adapters come and go for as long as a router runs.
_MOST_MODELS = 256


class ModelMetrics:
    def __init__(self, metrics: RouterMetrics, look_up: Callable[[str], str]) -> None:
        self._metrics = metrics
        self._look_up = look_up
        self._labels: set[str] = set()
        self._last_known: dict[str, str] = {}

    def own_name(self, record: RequestRecord) -> str:
        """The first name of the request's model, whatever the caller called it. Empty if there is no such model."""
        if (asked := record.model) is None:
            return ""
        name = next((answer.model for answer in record.answers if answer.model), "") or self._look_up(asked)
        if name and (asked in self._last_known or len(self._last_known) < 4 * _MOST_MODELS):
            self._last_known[asked] = name
        # When a model's workers are gone, its failures must still count as its own.
        return name or self._last_known.get(asked, "")

    def count(self, record: RequestRecord, model: str) -> None:
        if model and len(self._labels) < _MOST_MODELS:
            self._labels.add(model)
        label = model if model in self._labels else "other" if model else "unknown"
        self._metrics.model_requests.labels(label, record.outcome).inc()
        if record.first_token_seconds is not None:
            self._metrics.model_first_token.labels(label).observe(record.first_token_seconds)
        if record.answers and record.outcome == "ok":
            self._metrics.model_whole.labels(label).observe(time.monotonic() - record.began)
        for answer in record.answers:
            if answer.legs:
                self._metrics.model_queue.labels(label).observe(answer.times.seconds["queue"])
        if finished := [answer.usage for answer in record.answers if not answer.open_choices]:
            for kind in ("prompt", "cached", "completion"):
                self._metrics.model_tokens.labels(label, kind).inc(
                    sum(getattr(usage, f"{kind}_tokens") for usage in finished)
                )
