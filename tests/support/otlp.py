"""An OTLP receiver that keeps the spans."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def _value(value):
    kind = value.WhichOneof("value") or "string_value"
    return [*map(_value, value.array_value.values)] if kind == "array_value" else getattr(value, kind)


def _values(attributes):
    return {each.key: _value(each.value) for each in attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.env = {}

    def Export(self, request, context):
        for resource in request.resource_spans:
            service = _values(resource.resource.attributes)["service.name"]
            self.spans += [
                SimpleNamespace(
                    service=service,
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    attributes=_values(span.attributes),
                    events=[_values(event.attributes) for event in span.events],
                )
                for scope in resource.scope_spans
                for span in scope.spans
            ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return [span for span in self.spans if span.trace == trace_id]


@contextlib.contextmanager
def receiver():
    server, found = grpc.server(ThreadPoolExecutor(2)), Receiver()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(found, server)
    port = server.add_insecure_port("127.0.0.1:0")
    found.env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_BSP_SCHEDULE_DELAY": "300",
        # A skewed worker sets the deadline by Python's clock, and gRPC's core holds it against the true one.
        "OTEL_EXPORTER_OTLP_TIMEOUT": "60",
        # Only requests that bring a sampled parent are traced.
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
    }
    server.start()
    try:
        yield found
    finally:
        server.stop(None)
