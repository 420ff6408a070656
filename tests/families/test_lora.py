"""LoRA adapters beside their base model, from flags and loaded at run time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from pdserve.client import Client, pb
from scripts import models
from tests.support import http
from tests.support.engines import families
from tests.support.engines.families import SHORT, Family, random_ids
from tests.support.engines.real import GREEDY, salt

# The second has the same weights. With one more, the adapters take turns in vLLM's two slots.
NAMES = ("tuned", "again")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two adapters with different weights."""
    (tuned,) = models.built("llama_lora")
    other = shutil.copytree(tuned, tmp_path_factory.mktemp("adapters") / "other")
    weights = load_file(file := other / "adapter_model.safetensors")
    save_file({name: -value if "lora_B" in name else value for name, value in weights.items()}, file)
    return {**dict.fromkeys(NAMES, tuned), "other": other}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, folders):
    modules = ("--lora-modules", *(f"{name}={folder}" for name, folder in folders.items()))
    flags = (*modules, "--enable-lora", "--max-lora-rank=8", "--max-loras=2", "--dtype=bfloat16")
    with families.started(Family("llama", flags, cpu_needs=()), tmp_path_factory.mktemp("logs")) as running:
        yield running


def test_an_adapters_answer_is_one_servers_and_not_the_base_models(stack):
    cards = http.CLIENT.get(stack.router.url + "/v1/models").json()["data"]
    assert {card["id"]: card["parent"] for card in cards} == {"tiny": None} | dict.fromkeys((*NAMES, "other"), "tiny")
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


def test_requests_that_share_steps_get_only_their_own_weights(stack):
    def answer(body):
        return http.ask(stack.router, body)["choices"][0]["token_ids"]

    names = ("tuned", "tiny", "other", "tiny") * 3
    bodies = [
        {"prompt": random_ids(300, seed), **GREEDY, "max_tokens": 24, "model": name, "cache_salt": salt()}
        for seed, name in enumerate(names)
    ]
    with ThreadPoolExecutor(len(bodies)) as threads:
        together = list(threads.map(answer, bodies))
    for body, tokens in zip(bodies, together, strict=True):
        stack.check(body, tokens)
        stack.check(body, answer(body))  # This one finds the KV that the shared steps have cached.
    stack.wait_until_idle()


def test_an_adapter_is_loaded_replaced_in_place_and_unloaded_under_load(stack, folders, tmp_path):
    (keys := tmp_path / "keys").write_text("admin\n")
    folder = tmp_path / "live"
    # One salt and more than a block, so that the new weights would meet the old ones' KV.
    body = {"prompt": random_ids(300), **GREEDY, "cache_salt": salt()}
    sampling = {"max_tokens": 1000, "temperature": 0, "ignore_eos": True}
    long = pb.GenerateRequest(model="live", token_ids={"ids": body["prompt"]}, sampling=sampling)
    with (
        stack.other_router([stack.prefill], [stack.decode], f"--admin-key-file={keys}") as router,
        Client(router.address, max_retries=0) as client,
        ThreadPoolExecutor() as threads,
    ):

        def post(action, **fields):
            url, fields = f"{router.url}/v1/{action}_lora_adapter", {"lora_name": "live", **fields}
            return http.CLIENT.post(url, json=fields, headers={"x-api-key": "admin"})

        def answer(name):
            return http.ask(router, {**body, "model": name})["choices"][0]["token_ids"]

        first, streams = {}, {}
        for name in ("tuned", "other"):
            shutil.copytree(folders[name], folder, dirs_exist_ok=True)
            post("load", lora_path=str(folder), load_inplace=True).raise_for_status()
            first[name] = answer("live")
            next(events := client.generate(long))
            streams[name] = threads.submit(list, events)
        assert not streams["tuned"].done(), "both versions have to share steps"
        stack.check({**body, "model": "again"}, answer("again"))  # This evicts one, which vLLM then reads again.
        for name, tokens in first.items():
            stack.check({**body, "model": name}, tokens)

        (folder / "adapter_model.safetensors").write_bytes(b"not weights")
        assert post("load", lora_path=str(folder), load_inplace=True).status_code == 400
        stack.check({**body, "model": "other"}, answer("live"))
        post("unload").raise_for_status()
        assert http.post(router, {**body, "model": "live"}).status_code == 404
        answers = {
            name: [t for event in each.result() for t in event.delta.token_ids] for name, each in streams.items()
        }
    assert answers["tuned"][:8] != answers["other"][:8]
    for name, tokens in answers.items():
        stack.check({**body, "model": name, "max_tokens": 1000}, tokens)
    stack.wait_until_idle()
