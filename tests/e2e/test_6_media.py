"""Media that `vllm serve` misreads gets the answer that it gives for the same media in a plain form."""

import numpy as np
import pytest
from PIL import Image

from scripts.samples import encoded, part, pattern, picture, user, video
from tests.support import http
from tests.support.real import GREEDY, salt

GREY = pattern(31).convert("L")
WEBM = {"container": "webm", "codec": "libvpx"}


def body(media):
    return {**GREEDY, "messages": user("What is this?", media), "cache_salt": salt()}


@pytest.mark.parametrize(
    ("modality", "odd", "plain"),
    [
        ("image", encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), encoded(GREY)),
        ("video", video(31, **WEBM, piped=True), video(31, **WEBM)),
    ],
    ids=["16 bits", "no duration"],
)
def test_an_odd_file_from_a_host_that_fails_once(stack, modality, odd, plain):
    with http.file_server(lambda _, times: 503 if times == 1 else odd) as (url, asked):
        (choice,) = http.ask(stack.router, body(part(modality, url + "/a%281%29?type=a%2Fb")))["choices"]
    assert asked == {"/a%281%29?type=a%2Fb": 2}
    stack.check(body(part(modality, plain)), choice["token_ids"])


def test_a_picture_that_cannot_fit_is_refused_from_its_header(stack):
    # With its pixels cut off, decoding would call it corrupt.
    response = http.post(stack.router, body(part("image", picture(1, 4000, 3000)[:100])))
    assert response.status_code == 400 and "maximum context length of 4096" in response.text
