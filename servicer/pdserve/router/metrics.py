"""The router's metrics. Every label has a fixed set of values."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from pdserve.probes import SECONDS


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, text: str, labels: Sequence[str] = ()) -> Histogram:
            return Histogram(name, text, labels, buckets=SECONDS, registry=registry)

        def counter(name: str, text: str, label: str) -> Counter:
            return Counter(name, text, [label], registry=registry)

        self.requests = counter(
            "pdserve_requests_total", "Requests that ended: ok, cancelled, or an error's kind.", "outcome"
        )
        self.resumes = counter("pdserve_resumes_total", "Resumes, by the kind of error before them.", "cause")
        self.tokens = counter("pdserve_tokens_total", "Tokens of finished prompts: prompt, cached, completion.", "kind")
        self.local = counter(
            "pdserve_decode_prefills_total",
            "Prompts that decode ran itself, because of: fallback, short_prompt, sidecar.",
            "reason",
        )
        self.first_token = seconds("pdserve_first_token_seconds", "From a prompt's arrival to its first token.")
        self.between_tokens = seconds("pdserve_between_tokens_seconds", "Between one choice's deltas.")
        self.queue = seconds("pdserve_queue_seconds", "Waiting in the router for workers.")
        self.legs = seconds("pdserve_leg_seconds", "Calls to workers.", ["role"])
        self.open_requests = Gauge("pdserve_open_requests", "Requests being served.", registry=registry)
        self.workers = Gauge("pdserve_workers", "Workers that take requests.", ["role"], registry=registry)
