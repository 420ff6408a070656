"""KV events name a picture and a salt as plain vLLM does, so that llm-d's picker can match them."""

import io
from types import SimpleNamespace

import pytest
from PIL import Image
from vllm.distributed.kv_events import BlockStored
from vllm.renderers import ChatParams, renderer_from_config

from pdserve_engine import cache_names
from pdserve_engine.vllm.compat.core import events
from scripts import models
from scripts.samples import encoded, part, pattern, picture, user
from tests.support.rendering.prompts import (
    Prompts,
    worker_environment,  # noqa: F401
)

EVENTS = '--kv-events-config={"enable_kv_cache_events": true}'
PICTURES = {
    "png": part("image", picture(1)),
    "jpeg": part("image", encoded(pattern(2), "JPEG")),
    "transparent": part("image", encoded(Image.open(io.BytesIO(picture(3))).convert("RGBA"))),
    "with an id": part("image", picture(4)) | {"uuid": "me@cat"},
}


@pytest.fixture(scope="module")
def prompts():
    return Prompts(models.qwen3_vl(), EVENTS)


@pytest.mark.parametrize("item", PICTURES.values(), ids=PICTURES)
async def test_a_pictures_public_name_is_vllms_own_hash(prompts, item, monkeypatch):
    new, remembered = [(await prompts.render("chat", messages=user("Hi", item))).media.hashes for _ in range(2)]
    monkeypatch.setenv("VLLM_MEDIA_CONNECTOR", "http")
    _, (plain,) = await renderer_from_config(prompts.config).render_chat_async([user("Hi", item)], ChatParams())
    assert new == remembered and list(map(cache_names.public, new["image"])) == plain["mm_hashes"]["image"]


async def test_an_id_does_not_name_a_picture_in_the_engine(prompts):
    items = [part("image", picture(seed)) | {"uuid": "same"} for seed in (5, 6)]
    first, second = [(await prompts.render("chat", messages=user("Hi", item))).media.hashes for item in items]
    assert first != second


def test_events_lose_the_private_parts():
    salt, picture_name = cache_names.private("mine", "tenant"), cache_names.private("me@cat", "digest")
    keys = [("a@b", (picture_name, 3), salt), (cache_names.private("", "tenant"),), None]
    event, published = BlockStored([1, 2, 3], None, [], 16, None, "GPU", "a@b", keys), []
    publisher = SimpleNamespace(publish=published.append)
    events.publish_public_names(publisher)
    publisher.publish(SimpleNamespace(events=[event]))
    assert published[0].events[0].extra_keys == [("a@b", ("me@cat", 3), "mine"), None, None]
