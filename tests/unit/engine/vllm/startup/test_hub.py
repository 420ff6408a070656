"""The hub's own client against a stand-in hub whose file listing fails."""

import json

import pytest
from huggingface_hub import constants

from pdserve_engine.errors import SetupError
from pdserve_engine.vllm.startup import hub
from tests.support import http

COMMIT = "a" * 40
LISTING = b'[{"type": "file", "path": "README.md", "size": 1, "oid": "b"}]'


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))

    def run(model, listing):
        """Returns how often the listing was asked for."""

        def answer(path, _):
            return listing if "/tree/" in path else json.dumps({"id": model, "sha": COMMIT}).encode()

        with http.file_server(answer) as (url, asked):
            monkeypatch.setattr(constants, "ENDPOINT", url)
            hub.cache_listing(model, None, False)
        return sum(count for path, count in asked.items() if "/tree/" in path)

    return run


def test_a_listing_is_kept(start):
    assert start("some/model", LISTING) == 1
    assert start("some/model", 403) == 0


def test_a_listing_that_fails_names_the_cause(start):
    with pytest.raises(SetupError, match=r"cannot download some/model from .*403"):
        start("some/model", 403)


def test_a_cached_model_starts_while_the_hub_is_down(start, tmp_path):
    (tmp_path / "models--some--model" / "snapshots" / COMMIT).mkdir(parents=True)
    assert start("some/model", 403) == 1


@pytest.mark.parametrize("model", [".", "s3://bucket/model", "/no/such/folder"])
def test_other_names_are_left_to_vllm(start, model):
    assert start(model, 403) == 0


def test_a_cache_that_cannot_be_written_is_left_to_vllm(start, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    assert start("some/model", LISTING) == 0
