"""The router's metrics by tenant. The labels are the names of API keys, which no caller chooses."""

from pdserve.router.reporting.access_log import RequestRecord
from pdserve.router.reporting.metrics import RouterMetrics


def count(metrics: RouterMetrics, record: RequestRecord) -> None:
    if record.key and (tenant := record.key.name):
        metrics.tenant_requests.labels(tenant, record.outcome).inc()
        for kind, tokens in record.tokens().items():
            metrics.tenant_tokens.labels(tenant, kind).inc(tokens)
