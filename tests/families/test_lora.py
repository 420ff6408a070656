"""A LoRA adapter beside its base model."""

from pdserve.client import Client
from scripts import models
from tests.support import http
from tests.support.engines import families
from tests.support.engines.families import SHORT, Family, random_ids
from tests.support.engines.real import GREEDY, salt

# The second has the same weights, and makes the two take turns in vLLM's one slot.
NAMES = ("tuned", "again")


def test_an_adapters_answer_is_one_servers_and_not_the_base_models(tmp_path):
    (adapter,) = models.built("llama_lora")
    modules = ("--lora-modules", *(f"{name}={adapter}" for name in NAMES))
    family = Family("llama", (*modules, "--enable-lora", "--max-lora-rank=8", "--dtype=bfloat16"), cpu_needs=())
    with families.started(family, tmp_path) as stack:
        cards = http.CLIENT.get(stack.router.url + "/v1/models").json()["data"]
        assert {card["id"]: card["parent"] for card in cards} == {"tiny": None, "tuned": "tiny", "again": "tiny"}
        with Client(stack.router.address) as client:
            block = client.workers()[0].info.kv_block_size
        for length in (5, block + 1, 2 * block + 7):
            # One salt, so that each model's request meets the other's KV in the prefix caches.
            body = {"prompt": random_ids(length), **SHORT, "cache_salt": salt()}
            base, tuned, *repeated = [stack.same_tokens({**body, "model": name}) for name in ("tiny", "tuned") * 2]
            assert base != tuned and base[0] == repeated[0][0] and tuned[0] == repeated[1][0]
        stack.same_tokens({**body, "model": "again", "frequency_penalty": 1})
        body = {"prompt": random_ids(block + 1), **GREEDY, "max_tokens": 24, "model": "tuned"}
        stack.check(body, families.resumed(stack.router, body["prompt"], 3, model="tuned"))
        assert stack.decode.metric("vllm:nixl_bytes_transferred_sum")
        stack.wait_until_idle()
