"""vLLM's metrics, and its periodic figures, which pile up in a worker unless they are logged."""

from scripts.processes import wait_until
from tests.support import http
from tests.support.engines.real import GREEDY, salt


def test_decode_logs_the_figures_of_its_transfers(stack):
    http.ask(stack.router, {"prompt": "Hello there", "cache_salt": salt(), **GREEDY})
    wait_until(lambda: "KV Transfer metrics" in stack.decode.child.log.read_text(), 60, "decode's figures")


def test_vllms_metrics_count_the_tokens_that_pass_by_its_output_processor(stack):
    names = ("generation_tokens_total", "request_generation_tokens_sum", "inter_token_latency_seconds_count")
    before = [stack.decode.metric(f"vllm:{name}") for name in names]
    http.ask(stack.router, {"prompt": "Hello there", "cache_salt": salt(), **GREEDY, "max_tokens": 20})

    def counted():
        return [stack.decode.metric(f"vllm:{name}") - count for name, count in zip(names, before, strict=True)]

    # Prefill gave the first token, and decode's own first has no gap before it.
    wait_until(lambda: counted() == [19, 19, 18], 10, "decode's tokens to be counted")
