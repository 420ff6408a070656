"""Tenants' caches, and requests that own their files, on real engines."""

import itertools

from pdserve.client import Client, chat, pb
from pdserve.router.keys import Keys
from scripts.samples import part, picture, user
from tests.support import http
from tests.support.engines.real import GREEDY, salt

SEEDS = itertools.count(300_000)
QUESTION = "What is this?" + " And then?" * 60


def test_a_tenant_meets_only_its_own_prefix_cache_and_media_memory(stack, tmp_path):
    (keys := tmp_path / "keys").write_text("one name=first\nnext name=first\ntwo\n")
    (config := tmp_path / "router.yaml").write_text("share-caches: true\n")
    image = picture(next(SEEDS), 448, 352)
    seeing = chat(QUESTION, images=[image], temperature=0, max_tokens=8, ignore_eos=True)
    reading = pb.GenerateRequest(text=salt() + QUESTION, sampling={"max_tokens": 2})

    def ask(router, key):
        """Whether text and a picture met cached KV, and how many pictures were processed."""
        with Client(router.address, api_key=key) as client:
            read, seen = client.complete(reading), client.complete(seeing)
        body = {"messages": user(QUESTION, part("image", image)), **GREEDY, "max_tokens": 8}
        stack.check(body, seen.choices[0].token_ids)
        processed = sum(leg.media_processed for leg in seen.summary.legs)
        return read.summary.usage.cached_tokens > 0, seen.summary.usage.cached_tokens > 0, processed

    new, known = (False, False, 1), (True, True, 0)
    workers = ([stack.prefill], [stack.decode], f"--api-key-file={keys}")
    with stack.other_router(*workers) as router:
        assert [ask(router, key) for key in ("one", "two", "next", "two")] == [new, new, known, known]
    with stack.other_router(*workers, f"--config={config}") as router:
        assert [ask(router, key) for key in ("one", "two")] == [new, known]

    # The engine knows the tenant by this salt. Even a caller that has worked it out cannot send it.
    tenants = "@" + Keys("key", (), {}, keys).check({"x-api-key": "one"}).digest
    messages = [{"role": "user", "content": "Hi"}]
    for path, fields in {
        "/v1/completions": {"prompt": "Hi"},
        "/v1/chat/completions": {"messages": messages},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
    }.items():
        response = http.CLIENT.post(stack.router.url + path, json={"model": "tiny", "cache_salt": tenants, **fields})
        assert response.status_code == 400 and "cache_salt" in response.text


def test_a_tenant_meets_only_its_own_remembered_tokens(stack, tmp_path):
    (keys := tmp_path / "keys").write_text("one\ntwo\n")
    request = pb.GenerateRequest(text=salt() + QUESTION * 2, sampling={"max_tokens": 1})

    def hits(router, key):
        before = stack.prefill.metric("pdserve_token_memory_tokens_total", outcome="hit")
        with Client(router.address, api_key=key) as client:
            client.complete(request)
        return stack.prefill.metric("pdserve_token_memory_tokens_total", outcome="hit") > before

    with stack.other_router([stack.prefill], [stack.decode], f"--api-key-file={keys}") as router:
        assert [hits(router, key) for key in ("one", "two", "one")] == [False, False, True]
