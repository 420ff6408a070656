"""What one router core carries, over scripted workers: tokens and requests per second of the router's CPU time."""

from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import processes, serving
from scripts.compare.serving import Figures
from scripts.compare.stack import Stack

STEP_MS = 10
REQUESTS, CALLERS, REQUEST_TOKENS = 600, 32, 4

_PROMPT = Synthetic(input_tokens=32)


def engine() -> Figures:
    """The tokens that one emulated GPU gives, for scale."""
    rate = serving.engine_streams()["streams_tokens_per_second"]
    return {"router_http_tokens_per_second": rate, "router_grpc_tokens_per_second": rate}


async def _streams(stack: Stack, protocol: str) -> Figures:
    used, level, per_chunk = await serving.stream_load(stack)
    return {
        f"router_{protocol}_tokens_per_second": level.output_tokens / used["router"],
        f"router_{protocol}_tokens_per_chunk": per_chunk,
        f"router_{protocol}_delivered_per_second": level.output_tokens_per_second,
    }


async def http_streams(stack: Stack) -> Figures:
    return await _streams(stack, "http")


async def grpc_streams(stack: Stack) -> Figures:
    async with stack.over_grpc() as typed:
        return await _streams(typed, "grpc")


async def _short(stack: Stack, protocol: str) -> Figures:
    payloads = stack.payloads(_PROMPT, REQUEST_TOKENS, REQUESTS)
    meter = processes.Meter(stack.children.values())
    records = await stack.sender.at_concurrency(payloads, CALLERS)
    used = meter.seconds()
    stack.summed_up(records, REQUEST_TOKENS)
    return {f"router_{protocol}_requests_per_second": REQUESTS / used["router"]}


async def http_requests(stack: Stack) -> Figures:
    return await _short(stack, "http")


async def grpc_requests(stack: Stack) -> Figures:
    async with stack.over_grpc() as typed:
        return await _short(typed, "grpc")
