"""All that users may depend on by name. Run as a program, it prints the names that the committed list lacks."""

import asyncio

from google.protobuf import descriptor_pb2

from pdserve import client
from pdserve.cli import main
from pdserve.fronts.http.app import make_app
from pdserve.router.config import RouterConfig
from pdserve.router.router import Router
from pdserve.telemetry.probes import routes
from pdserve.worker.metrics import WorkerMetrics
from pdserve_proto.v1 import inference_pb2, router_pb2, worker_pb2
from tests.support.paths import DATA


def contract():
    for module in (inference_pb2, router_pb2, worker_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in message.field:
                yield "field", message.name, field.name, field.number, field.label, field.type, field.type_name
        for enum in file.enum_type:
            yield from (("value", enum.name, value.name, value.number) for value in enum.value)
        for service in file.service:
            for call in service.method:
                streams = call.client_streaming, call.server_streaming
                yield "call", service.name, call.name, call.input_type, call.output_type, streams


async def names():
    items = list(contract())
    router = Router(RouterConfig())
    for command in main.COMMANDS:
        items += [("flag", command, flag) for flag in main.command_parser(command)._option_string_actions]
    for route in make_app(router, routes(router.metrics.registry, str, str)).router.routes():
        items.append(("route", route.method, route.resource.canonical))
    for metrics in (router.metrics, WorkerMetrics()):
        for metric in metrics.registry._collector_to_names:
            items += [("metric", each.name, each.type, getattr(metric, "_labelnames", ())) for each in metric.collect()]
    for name in client.__all__:
        found = getattr(client, name)
        members = [each for each in vars(found) if each[0] != "_"] if isinstance(found, type) else []
        items += [("client", name, member) for member in ("", *members)]
    return [" ".join(map(str, item)).strip() for item in items]


if __name__ == "__main__":
    for name in sorted(set(asyncio.run(names())) - set((DATA / "public-names.txt").read_text().splitlines())):
        print(name)
