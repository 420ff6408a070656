"""Proxies, vLLM's variables and success statuses. Every host and proxy is a loopback server of the test's own."""

import asyncio
import base64
import socket
import time

import pytest

from pdserve.client import ServeError, chat
from pdserve.worker.media.fetch_settings import FetchSettings
from pdserve_engine import limits
from pdserve_engine.errors import SetupError
from tests.integration.worker.test_media_urls import PICTURE_REPLY, allowing, ask, reply, replying
from tests.support.http import file_server

PICTURE = b"p" * 800


@pytest.fixture(autouse=True)
def no_proxy_of_the_machines(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


async def test_any_success_status_with_the_whole_file_is_read(cluster):
    await allowing(cluster, "127.0.0.1")
    for status, *headers in [(201,), (202,), (203,), (206, "Content-Range: bytes 0-799/800")]:
        async with replying(reply(status, *headers, body=PICTURE)) as (url, _):
            assert await ask(cluster, url) == await ask(cluster, PICTURE)


async def test_a_part_of_a_file_does_not_pass_for_the_whole(cluster):
    await allowing(cluster, "127.0.0.1")
    for part in ("bytes 0-799/900", "bytes 100-899/900", "bytes 0-799/*", "bytes 0-899/900", ""):
        async with replying(reply(206, f"Content-Range: {part}", body=PICTURE)) as (url, _):
            with pytest.raises(ServeError, match="only a part of the file"):
                await ask(cluster, url)


@pytest.mark.parametrize(("allowed", "sent"), [("localhost", "localhost"), ("127.0.0.0/8", "127.0.0.1")])
async def test_a_proxy_is_given_a_name_that_is_allowed_or_the_address_that_was_checked(
    cluster, monkeypatch, allowed, sent
):
    async with replying(PICTURE_REPLY) as (proxy, requests), replying(reply(404)) as (url, direct):
        monkeypatch.setenv("HTTP_PROXY", proxy.replace("http://", "me:secret@"))
        await allowing(cluster, allowed, "::1")
        port = url.rpartition(":")[2]
        assert await ask(cluster, f"http://localhost:{port}/a%281%29?b=%2F") == await ask(cluster, PICTURE)
    (request,) = requests
    assert request.startswith(f"GET http://{sent}:{port}/a%281%29?b=%2F ") and not direct
    assert f"\r\nHost: localhost:{port}\r\n" in request
    assert f"\r\nProxy-Authorization: Basic {base64.b64encode(b'me:secret').decode()}\r\n" in request


async def test_https_goes_through_its_own_proxy_by_name(cluster, monkeypatch):
    async with replying(reply(407)) as (proxy, requests), replying(reply(404)) as (url, direct):
        monkeypatch.setenv("https_proxy", proxy.replace("//", "//me:secret@"))
        await allowing(cluster, "127.0.0.0/8", "::1")
        with pytest.raises(ServeError, match=r"the proxy answered with HTTP 407 for localhost$"):
            await ask(cluster, url.replace("http://127.0.0.1", "https://localhost"))
    assert requests[0].startswith("CONNECT localhost:") and not direct


async def test_the_host_policy_holds_behind_a_proxy_and_after_a_redirect(cluster, monkeypatch):
    with file_server(lambda *_: b"secret") as (inner, asked), file_server(lambda *_: PICTURE, "127.0.0.2") as (url, _):
        async with replying(reply(302, f"Location: {inner}")) as (proxy, requests):
            monkeypatch.setenv("HTTP_PROXY", proxy)
            monkeypatch.setenv("HTTPS_PROXY", proxy)
            await allowing(cluster, "127.0.0.2")
            for refused in (url, inner, inner.replace("127.0.0.1", "localhost"), inner.replace("http", "https")):
                with pytest.raises(ServeError, match=r"(127\.0\.0\.1|localhost) is not a public address"):
                    await ask(cluster, refused)
    assert [request.split()[1] for request in requests] == [url] and not asked


@pytest.mark.parametrize("allowed", ["media.invalid", "0.0.0.0/0", "127.0.0.1"])
async def test_a_name_that_only_the_proxy_can_look_up_has_to_be_allowed(cluster, monkeypatch, allowed):
    async def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    async with replying(PICTURE_REPLY) as (proxy, requests):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        await allowing(cluster, allowed)
        monkeypatch.setattr(type(asyncio.get_running_loop()), "getaddrinfo", unknown)
        if allowed == "127.0.0.1":
            with pytest.raises(ServeError, match=r"cannot be looked up; .* --allow-media-host"):
                await ask(cluster, "http://media.invalid/a")
            assert not requests
        else:
            assert await ask(cluster, "http://media.invalid/a") == await ask(cluster, PICTURE)


@pytest.mark.parametrize("exempt", ["*", "a.invalid, 127.0.0.1", "127.0.0.0/8"])
async def test_no_proxy_exempts_a_host(cluster, monkeypatch, exempt):
    async with replying(reply(403)) as (proxy, requests), replying(PICTURE_REPLY) as (url, _):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        monkeypatch.setenv("NO_PROXY", exempt)
        await allowing(cluster, "127.0.0.1")
        assert await ask(cluster, url) == await ask(cluster, PICTURE)
    assert not requests


async def test_each_modality_has_its_own_timeout(cluster, monkeypatch):
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.1)
    monkeypatch.setattr(limits, "LONG_FETCH_SECONDS", 0.1)
    monkeypatch.setenv("VLLM_VIDEO_FETCH_TIMEOUT", "90")
    await allowing(cluster, "127.0.0.1")
    with file_server(lambda *_: time.sleep(0.3) or PICTURE) as (url, _):
        assert (await cluster.client.complete(chat("Hi", videos=[url]))).text
        with pytest.raises(ServeError, match=r"over the limit of 0\.1 s"):
            await ask(cluster, url)
    monkeypatch.setenv("VLLM_IMAGE_FETCH_TIMEOUT", "7")
    monkeypatch.setenv("VLLM_AUDIO_FETCH_TIMEOUT", "8")
    assert FetchSettings.from_environment().seconds == {"image": 7, "audio": 8, "video": 90}


@pytest.mark.parametrize(
    ("variable", "answer", "cause"),
    [
        ("VLLM_MEDIA_FETCH_MAX_RETRIES", 503, "HTTP 503, on attempt 1"),
        ("VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB", bytes(limits.MIB + 1), "its size is over the limit of 1,048,576"),
        ("VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB", bytes(600_000), "request's media is over the limit of 1,048,576"),
    ],
    ids=["attempts", "item", "request"],
)
async def test_vllms_variables_bound_a_fetch(cluster, monkeypatch, variable, answer, cause):
    monkeypatch.setenv(variable, "1")
    await allowing(cluster, "127.0.0.1")
    with file_server(lambda *_: answer) as (url, _), pytest.raises(ServeError, match=cause):
        await cluster.client.complete(chat("Hi", images=[url + "/a", url + "/b"]))


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_timeout_is_named(monkeypatch, value):
    monkeypatch.setenv("VLLM_VIDEO_FETCH_TIMEOUT", value)
    with pytest.raises(SetupError, match="VLLM_VIDEO_FETCH_TIMEOUT has to be a number"):
        FetchSettings.from_environment()


async def test_many_pictures_are_fetched_a_few_at_a_time(cluster, monkeypatch):
    monkeypatch.setattr(limits, "FETCHES_AT_ONCE", 4)
    await allowing(cluster, "127.0.0.1")
    running, most = set(), []

    def answer(path, _):
        running.add(path)
        most.append(len(running))
        time.sleep(0.01)
        running.remove(path)
        return path.encode()

    with file_server(answer) as (url, asked):
        assert (await cluster.client.complete(chat("Hi", images=[f"{url}/{n}" for n in range(80)]))).text
    assert len(asked) == 80 and max(most) <= 4
