"""The contract with an outside scheduler, such as llm-d's picker: the header that it sends, and the load it scrapes."""

import contextlib
import ipaddress
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pdserve.router.fleet.connection import Connection
from pdserve.router.fleet.pool import Pool
from pdserve.router.scheduling.filters import Route
from pdserve.transport import net
from pdserve_engine.errors import Kind, ServeError, invalid

# The old name wins, as in llm-d's own sidecar. A picker from before the rename overwrites only that name, and passes
# on whatever a caller has put under the new one.
PREFILL_HEADERS = ("x-prefiller-host-port", "x-llm-d-prefiller-host-port")


def route(headers: Mapping[str, Any], pool: Pool) -> Route:
    """The first entry of the header's list that is a serving worker. An address outside the pool is never called."""
    header = next((name for name in PREFILL_HEADERS if name in headers), None)
    if header is None or not (entries := headers[header].replace(",", " ").split()):
        return Route()
    try:
        addresses = [_parse(entry.removeprefix("http://")) for entry in entries]
    except ValueError:
        raise invalid(f"{header} must be HOST:PORT, or several of those with commas", header) from None
    hosts = _by_host(pool.connections)
    named = [connections for host, port in addresses if (connections := _prefill_at(hosts.get(host, {}), port))]
    if not named:
        raise _refusal(header, pool, [host for host, _ in addresses if host not in hosts])
    chosen = next((entry for entry in named if any(each.worker and each.worker.serving for each in entry)), named[0])
    return Route(frozenset(connection.address for connection in chosen))


def _parse(address: str) -> tuple[str, int]:
    """Gives each host one spelling."""
    host, port = net.split(address)
    if ":" in host:
        with contextlib.suppress(ValueError):
            host = ipaddress.IPv6Address(host).compressed
    return host.lower(), port


def _by_host(connections: Sequence[Connection]) -> dict[str, dict[int, list[Connection]]]:
    hosts: dict[str, dict[int, list[Connection]]] = {}
    for connection in connections:
        for host, port in map(_parse, connection.aliases):
            hosts.setdefault(host, {}).setdefault(port, []).append(connection)
    return hosts


def _prefill_at(ports: Mapping[int, Sequence[Connection]], port: int) -> list[Connection]:
    """llm-d names a pod by its pool's HTTP port, so on a host with one worker any port stands for that worker."""
    connections = next(iter(ports.values())) if len(ports) == 1 else ports.get(port, ())
    return [connection for connection in connections if connection.role == "prefill"]


def _refusal(header: str, pool: Pool, unknown_hosts: Sequence[str]) -> ServeError:
    """A picker hears of a new pod before DNS does. That is no mistake of the caller's, and a retry will succeed."""
    prefills = [connection for connection in pool.connections if connection.role == "prefill"]
    may_grow = not prefills or any(connection.aliases != {connection.address} for connection in prefills)
    if may_grow and any(map(net.is_address, unknown_hosts)):
        problem = f"{header} names a host that this router's --prefill has not resolved to; if it is new, try again"
        return ServeError(Kind.UNAVAILABLE, problem, header)
    return invalid(f"{header} names no prefill worker of this router", header)


class _Load(Collector):
    """The decode worker's load under vLLM's names. The picker reads one series of each, so workers are summed."""

    def __init__(self, pool: Pool, queued: Callable[[], int]) -> None:
        self._pool = pool
        self._queued = queued

    def collect(self) -> Iterator[GaugeMetricFamily]:
        workers = [worker for worker in self._pool.workers() if worker.role == "decode"]
        if not workers:
            return  # Zeros would make this the idlest pod of the pool.
        first, blocks = workers[0].info, sum(worker.info.kv_blocks for worker in workers)

        def gauge(name: str, text: str, value: float, **labels: str) -> GaugeMetricFamily:
            family = GaugeMetricFamily(name, text)
            family.add_sample(name, {"model_name": first.model_names[0], **labels}, value)
            return family

        waiting = self._queued() + sum(worker.status.waiting for worker in workers)
        running = sum(worker.status.running for worker in workers)
        used = sum(worker.status.kv_blocks_used for worker in workers) / max(1, blocks)
        sizes = {"block_size": str(first.kv_block_size), "num_gpu_blocks": str(blocks)}
        yield gauge("vllm:num_requests_waiting", "Requests in the router's queue and in decode's.", waiting)
        yield gauge("vllm:num_requests_running", "Choices that decode is running.", running)
        yield gauge("vllm:kv_cache_usage_perc", "The share of decode's KV blocks held, from 0 to 1.", used)
        yield gauge("vllm:cache_config_info", "The size of decode's KV cache, in the labels.", 1, **sizes)


def export_load(registry: CollectorRegistry, pool: Pool, queued: Callable[[], int]) -> None:
    """Adds what the scheduler scrapes to a sidecar's metrics."""
    registry.register(_Load(pool, queued))
