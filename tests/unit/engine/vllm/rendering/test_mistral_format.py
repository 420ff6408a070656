"""Pictures with a tokenizer in Mistral's own format, on vLLM's real renderer and Pixtral's real processor."""

import base64
import io
import json
import shutil
from importlib.resources import files

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image

from scripts.samples import part, pattern, picture, user
from tests.support.rendering.prompts import (
    Prompts,
    worker_environment,  # noqa: F401
)

TOKENIZER = files("mistral_common") / "data" / "mistral_instruct_tokenizer_241114.model.v7m1"
FLAGS = ("--tokenizer-mode=mistral", "--config-format=mistral", "--load-format=dummy", "--dtype=float32")
SIZES = {"dim": 64, "n_layers": 1, "head_dim": 64, "hidden_dim": 64, "n_heads": 1, "n_kv_heads": 1, "norm_eps": 1e-5}
TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
PICTURES = {"num_channels": 3, "image_size": 1024, "patch_size": 16, "rope_theta": 1e4, "image_token_id": 10}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixtral")
    shutil.copy(TOKENIZER, folder / "tokenizer.model.v7m1")
    params = SIZES | {"vocab_size": 32768, "max_position_embeddings": 4096, "vision_encoder": TOWER | PICTURES}
    (folder / "params.json").write_text(json.dumps(params))
    return Prompts(folder, *FLAGS)


def mistrals_tokens(*pictures):
    messages = user("Hi", *(part("image", each, "image/png") for each in pictures))
    return (
        MistralTokenizer.from_file(str(TOKENIZER))
        .encode_chat_completion(ChatCompletionRequest.from_openai(messages))
        .tokens
    )


async def test_pictures_give_mistrals_own_tokens_in_every_dialect(prompts):
    pictures = [picture(1, 96, 48), picture(2, 40, 100)]
    urls, hi = [part("image", each)["image_url"]["url"] for each in pictures], {"type": "text", "text": "Hi"}
    inputs = [*({"type": "input_image", "image_url": url} for url in urls), hi | {"type": "input_text"}]
    blocks = [
        {"type": "image", "source": {"type": "base64", "data": base64.b64encode(each).decode()}} for each in pictures
    ]
    for dialect, body in [
        ("chat", {"messages": user("Hi", *(part("image", url) for url in urls))}),
        ("responses", {"input": [{"role": "user", "content": inputs}]}),
        ("messages", {"messages": user("Hi", *blocks)}),
    ]:
        prompt = await prompts.render(dialect, **body)
        assert prompt.token_ids == mistrals_tokens(*pictures), dialect
        assert [place.length for place in prompt.media.placeholders["image"]] == [7 * 3, 4 * 7]


async def test_a_rotated_photo_gets_the_room_of_the_picture_that_the_model_sees(prompts):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    pattern(3, 96, 48).save(file, "JPEG", exif=exif)
    prompt = await prompts.render("chat", messages=user("Hi", part("image", file.getvalue())))
    assert prompt.token_ids == mistrals_tokens(picture(3, 48, 96))
