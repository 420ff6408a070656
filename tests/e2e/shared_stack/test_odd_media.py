"""Media that `vllm serve` misreads gets the answer that it gives for the same media in a plain form."""

import io

import numpy as np
import pytest
from PIL import Image
from pillow_heif import open_heif

from scripts.samples import encoded, part, pattern, picture, user, video
from tests.support import http
from tests.support.engines.real import GREEDY, salt
from tests.support.rendering.media import SLIDE, footage, heic, recording

GREY = pattern(31).convert("L")
WEBM = {"container": "webm", "codec": "libvpx"}
LOSSLESS = {"container": "matroska", "codec": "ffv1"}
HEIC, JPEG = heic(pattern(32, 96, 64)), encoded(pattern(33), "JPEG")
TENTHS = range(0, 10000, 100)
ON_SCREEN = (np.searchsorted(SLIDE, TENTHS, "right") - 1).tolist()


def body(media):
    return {**GREEDY, "messages": user("What is this?", media), "cache_salt": salt()}


@pytest.mark.parametrize(
    ("modality", "odd", "plain"),
    [
        ("image", encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), encoded(GREY)),
        ("video", video(31, **WEBM, piped=True), video(31, **WEBM)),
        ("image", HEIC, encoded(open_heif(io.BytesIO(HEIC)).to_pillow())),
        ("image", JPEG[:-2], JPEG),
        (
            "image",
            encoded(Image.new("RGB", (64, 64), "red"), transparency=(255, 0, 0)),
            encoded(Image.new("RGB", (64, 64), "white")),
        ),
        (
            "video",
            recording([0], 40, **LOSSLESS, numbers=[20]),
            recording([0, 500], 1000, **LOSSLESS, numbers=[20, 20], rate=2),
        ),
        ("video", recording(SLIDE, 10000, **LOSSLESS), recording(TENTHS, 10000, **LOSSLESS, numbers=ON_SCREEN)),
    ],
    ids=["16 bits", "no duration", "heic", "no end marker", "transparent colour", "one frame", "variable rate"],
)
def test_an_odd_file_from_a_host_that_fails_once(stack, modality, odd, plain):
    with http.file_server(lambda _, times: 503 if times == 1 else odd) as (url, asked):
        (choice,) = http.ask(stack.router, body(part(modality, url + "/a%281%29?type=a%2Fb")))["choices"]
    assert asked == {"/a%281%29?type=a%2Fb": 2}
    stack.check(body(part(modality, plain)), choice["token_ids"])


def test_a_video_of_which_only_a_part_is_decoded(stack):
    before = stack.prefill.metric("pdserve_videos_decoded_total", way="sparse")
    stack.same_tokens(body(part("video", footage(34, "libx264", {"g": "15"}))))
    assert stack.prefill.metric("pdserve_videos_decoded_total", way="sparse") == before + 1


def test_eighty_small_pictures(stack):
    stack.same_tokens({**GREEDY, "messages": user("Which?", *(part("image", picture(n, 64, 64)) for n in range(80)))})


def test_a_picture_that_cannot_fit_is_refused_from_its_header(stack):
    # With its pixels cut off, decoding would call it corrupt.
    response = http.post(stack.router, body(part("image", picture(1, 4000, 3000)[:100])))
    assert response.status_code == 400 and "maximum context length is 4096" in response.text
