"""vLLM's periodic figures, which pile up in a worker unless they are logged."""

from scripts.processes import wait_until
from tests.support import http
from tests.support.engines.real import GREEDY, salt


def test_decode_logs_the_figures_of_its_transfers(stack):
    http.ask(stack.router, {"prompt": "Hello there", "cache_salt": salt(), **GREEDY})
    wait_until(lambda: "KV Transfer metrics" in stack.decode.child.log.read_text(), 60, "decode's figures")
