"""The router's metrics. Every label has a bounded set of values."""

import bisect
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from pdserve.telemetry.probes import SECONDS

_Metric = TypeVar("_Metric", Counter, Histogram)


def _remembering_labels(metric: _Metric) -> _Metric:
    """A request looks up more than a dozen series, and the library takes longer to find one than to count in it."""
    metric.labels = functools.cache(metric.labels)  # type: ignore[method-assign]
    return metric


class _TokenHistogram(Collector):
    """A histogram without locks. Fed for every token, those of `Histogram` take a twentieth of the router's time."""

    def __init__(self, name: str, text: str, registry: CollectorRegistry) -> None:
        self._name, self._text, self._created = name, text, time.time()
        self._counts, self._sum = [0] * (len(SECONDS) + 1), 0.0
        registry.register(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(SECONDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        family = HistogramMetricFamily(self._name, self._text, buckets, self._sum)
        family.add_sample(f"{self._name}_created", {}, self._created)
        yield family


class _ListGauge(Collector):
    """A gauge that is 1 for each set of labels that `listed` gives at the time."""

    def __init__(self, name: str, text: str, labels: Sequence[str], registry: CollectorRegistry) -> None:
        self.listed: Callable[[], Iterable[Sequence[str]]] = tuple
        self._family = functools.partial(GaugeMetricFamily, name, text, labels=labels)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = self._family()
        for values in self.listed():
            family.add_metric(values, 1)
        yield family


class RouterMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, text: str, labels: Sequence[str] = ()) -> Histogram:
            return _remembering_labels(Histogram(name, text, labels, buckets=SECONDS, registry=registry))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return _remembering_labels(Counter(name, text, labels, registry=registry))

        self.requests = counter(
            "pdserve_requests_total", "Requests that ended: ok, cancelled, or an error's kind.", "outcome"
        )
        self.resumes = counter("pdserve_resumes_total", "Resumes, by the kind of error before them.", "cause")
        self.tokens = counter("pdserve_tokens_total", "Tokens of finished prompts: prompt, cached, completion.", "kind")
        self.local = counter(
            "pdserve_decode_prefills_total", "Prompts that decode ran itself, by the placement's reason.", "reason"
        )
        self.placements = counter(
            "pdserve_placements_total",
            "Attempts, by where they ran and why: split, or both legs on decode or on prefill.",
            "placement",
            "reason",
        )
        self.ignored_fields = counter(
            "pdserve_ignored_fields_total",
            "Fields that vLLM does not know, for the first 64 names. Then: other.",
            "field",
        )
        self.unknown_routes = counter(
            "pdserve_unknown_routes_total", "Calls to routes that do not exist, for the first 64. Then: other.", "route"
        )
        self.first_token = seconds("pdserve_first_token_seconds", "From a prompt's arrival to its first token.")
        self.between_tokens = _TokenHistogram(
            "pdserve_between_tokens_seconds", "Between one choice's deltas.", registry
        )
        self.queue = seconds("pdserve_queue_seconds", "Waiting in the router for workers.")
        self.legs = seconds("pdserve_leg_seconds", "Calls to workers.", ["role"])
        self.open_requests = Gauge("pdserve_open_requests", "Requests being served.", registry=registry)
        self.queued = Gauge("pdserve_queued_requests", "Prompts that wait, whatever for.", registry=registry)
        self.queued_for = Gauge(
            "pdserve_queued_for_role", "Prompts in the queue, by the role that is short.", ["role"], registry=registry
        )
        self.lag = Gauge("pdserve_lag_seconds", "How late the router's own work runs.", registry=registry)
        self.body_bytes = Gauge("pdserve_body_bytes", "Request bytes that count against the budget.", registry=registry)
        self.workers = Gauge("pdserve_workers", "Workers that take requests.", ["role"], registry=registry)
        text = "Workers and pairs that get no requests, because they fail where their peers succeed."
        self.workers_out = _ListGauge("pdserve_workers_out", text, ["role", "address", "cause"], registry)

        self.tenant_requests = counter("pdserve_tenant_requests_total", "Requests that ended.", "tenant", "outcome")
        self.tenant_tokens = counter("pdserve_tenant_tokens_total", "Tokens of requests that ended.", "tenant", "kind")

        self.model_requests = counter("pdserve_model_requests_total", "Requests that ended.", "model", "outcome")
        self.model_tokens = counter("pdserve_model_tokens_total", "Tokens of finished prompts.", "model", "kind")
        self.model_whole = seconds("pdserve_model_request_seconds", "From arrival to a good answer's end.", ["model"])
        self.model_first_token = seconds(
            "pdserve_model_first_token_seconds", "From a stream's arrival to its first token.", ["model"]
        )
        self.model_queue = seconds("pdserve_model_queue_seconds", "A prompt's waits in the router, summed.", ["model"])
