"""OpenTelemetry spans. Tracing is off, and the SDK not loaded, unless the standard variables name an OTLP endpoint."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.trace import Span as Span
from opentelemetry.trace import SpanKind, StatusCode

from pdserve_engine.errors import ServeError, SetupError

_OFF = nullcontext(trace.INVALID_SPAN)
_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"

_tracer: trace.Tracer | None = None


def endpoint() -> str | None:
    """Where spans go, as a full address."""
    env = os.environ
    if env.get("OTEL_SDK_DISABLED", "").lower() == "true" or env.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    base = env.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if base and _protocol() != "grpc":
        base = base.rstrip("/") + "/v1/traces"
    return env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or base or None


def _protocol() -> str:
    return os.environ.get(_PROTOCOL) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"


def configure(service: str) -> None:
    global _tracer
    if not endpoint():
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    protocol = _protocol()
    if protocol not in ("grpc", "http/protobuf"):
        raise SetupError(f"the OTLP protocol {protocol!r} is not supported: use grpc or http/protobuf")
    # vLLM's own tracer reads these two.
    os.environ[_PROTOCOL] = protocol
    os.environ.setdefault("OTEL_SERVICE_NAME", service)
    # The global provider is left to vLLM.
    provider = TracerProvider(resource=Resource.create())
    provider.add_span_processor(BatchSpanProcessor(OverGrpc() if protocol == "grpc" else OverHttp()))
    _tracer = provider.get_tracer("pdserve")


def span(name: str, parent: Mapping[str, Any] | None = None) -> AbstractContextManager[Span]:
    """Opens a span under `parent`, the headers of an incoming call, or else under the current span."""
    return _OFF if _tracer is None else _span(_tracer, name, parent)


@contextmanager
def _span(tracer: trace.Tracer, name: str, parent: Mapping[str, Any] | None) -> Iterator[Span]:
    with tracer.start_as_current_span(
        name,
        context=None if parent is None else propagate.extract(parent),
        kind=SpanKind.INTERNAL if parent is None else SpanKind.SERVER,
        # An exception's text may quote the request.
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield current
        except Exception as error:
            current.set_status(StatusCode.ERROR)
            label = error.kind.label if isinstance(error, ServeError) else type(error).__name__
            current.set_attribute("error.type", label)
            raise


def headers() -> dict[str, str]:
    """The headers that make the current span the parent of an outgoing call."""
    carrier: dict[str, str] = {}
    if _tracer is not None:
        propagate.inject(carrier)
    return carrier


def trace_id() -> str:
    context = trace.get_current_span().get_span_context()
    return f"{context.trace_id:032x}" if context.is_valid else ""
