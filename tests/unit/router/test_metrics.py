"""The router's own histogram, against the library's."""

from prometheus_client import CollectorRegistry, Histogram

from pdserve.router.reporting.metrics import RouterMetrics
from pdserve.telemetry.probes import SECONDS

NAME = "pdserve_between_tokens_seconds"


def samples(registry):
    (family,) = (each for each in registry.collect() if each.name == NAME)
    return family.type, [
        (name, labels, name.endswith("_created") or value) for name, labels, value, *_ in family.samples
    ]


def test_the_gaps_between_tokens_are_exposed_as_the_library_would():
    ours, registry = RouterMetrics(), CollectorRegistry()
    library = Histogram(NAME, "", buckets=SECONDS, registry=registry)
    for seconds in (0, 0.0011, 0.02, *SECONDS, 1000):
        ours.between_tokens.observe(seconds)
        library.observe(seconds)
    assert samples(ours.registry) == samples(registry)
