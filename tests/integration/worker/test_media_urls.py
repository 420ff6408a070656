"""Fetching media, from loopback servers that the tests start."""

import asyncio
import base64
import contextlib
import logging
import time

import pytest

from pdserve.client import ServeError, chat
from pdserve_engine import limits
from tests.support.http import file_server


async def ask(cluster, source):
    return (await cluster.client.complete(chat("Hi", images=[source]))).text


async def allowing(cluster, *hosts):
    await cluster.start(worker={"allowed_media_hosts": hosts})


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_by_default_without_connecting(pair, host):
    with file_server(lambda *_: b"picture") as (url, asked), pytest.raises(ServeError, match="--allow-media-host"):
        await ask(pair, url.replace("127.0.0.1", host))
    assert not asked


async def test_file_urls_are_refused(pair, tmp_path):
    (tmp_path / "a.png").write_bytes(b"picture")
    with pytest.raises(ServeError, match="must start with http"):
        await ask(pair, (tmp_path / "a.png").as_uri())


@pytest.mark.parametrize(
    ("allowed", "host"), [("127.0.0.0/8", "localhost"), ("LOCALHOST", "localhost"), ("127.0.0.1",) * 2]
)
async def test_a_name_or_a_network_opens_a_host(cluster, allowed, host):
    await allowing(cluster, allowed)
    with file_server(lambda path, _: b"picture" if path == "/b" else "/b") as (url, asked):
        assert await ask(cluster, url.replace("127.0.0.1", host) + "/a") == await ask(cluster, b"picture")
    assert asked == {"/a": 1, "/b": 1}


@pytest.mark.parametrize("allowed", ["127.0.0.1", "localhost"])
async def test_each_redirect_is_checked(cluster, allowed):
    await allowing(cluster, allowed)
    with file_server(lambda *_: b"secret", "127.0.0.2") as (inner, asked), file_server(lambda *_: inner) as (url, _):
        with pytest.raises(ServeError, match=r"127\.0\.0\.2 is not a public address"):
            await ask(cluster, url.replace("127.0.0.1", allowed))
        assert not asked


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda *_: 404, "answered with HTTP 404"),
        (lambda path, _: path, "redirects more than the limit of 10"),
        (lambda *_: b"x" * 2000, "over the limit of 1,000 bytes"),
        (lambda *_: time.sleep(1) or b"x", "over the limit of 0.3 s"),
        (lambda *_: "file:///nowhere", "must start with http"),
        (lambda *_: b"", "it is empty"),
    ],
)
async def test_a_failed_fetch_names_its_cause_and_no_secret(cluster, monkeypatch, caplog, answer, cause):
    caplog.set_level(logging.DEBUG, "pdserve")
    monkeypatch.setattr(limits, "MEDIA_BYTES", 1000)
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.3 if "0.3 s" in cause else 30)
    await allowing(cluster, "127.0.0.1")
    with file_server(answer) as (url, _), pytest.raises(ServeError, match=f"media item 1 .image.: .*{cause}") as caught:
        await ask(cluster, url.replace("//", "//user:SECRET@") + "/SECRET?token=SECRET")
    assert "SECRET" not in caught.value.message + str([vars(record) for record in caplog.records])


async def test_data_urls_as_people_write_them(pair):
    data = bytes(range(256)) + b"x"
    plain = base64.b64encode(data).decode()
    payloads = [plain, base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode().rstrip("=")]
    urls = [f"DATA:IMAGE/PNG;charset=x;BASE64,{payload}" for payload in (*payloads, plain.replace("=", "%3D"))]
    assert {await ask(pair, url) for url in urls} == {await ask(pair, data)}
    for url, cause in (("data:image/png;base64,a*b", "not valid base64"), ("data:image/png", "no comma")):
        with pytest.raises(ServeError, match=cause):
            await ask(pair, url)


def reply(status, *headers, body=b""):
    return "\r\n".join([f"HTTP/1.1 {status} X", "Connection: close", *headers, "", ""]).encode() + body


PICTURE_REPLY = reply(200, body=b"p" * 800)


@contextlib.asynccontextmanager
async def replying(*replies):
    """Sends these bytes in turn, and the last from then on. Yields its URL and the requests as they came."""
    requests = []

    async def serve(reader, writer):
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(replies[min(len(requests), len(replies)) - 1])
        await asyncio.sleep(0.02)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", requests


@pytest.mark.parametrize(
    "failures",
    [
        [reply(503)],
        [reply(429, "Retry-After: soon"), reply(502, "Retry-After: Wed, 21 Oct 2015 07:28:00 GMT")],
        [b""] * 3,
        [reply(200, "Content-Length: 800", body=b"p" * 700)],
    ],
    ids=["503", "twice", "dropped", "cut short"],
)
async def test_a_passing_failure_is_tried_again(cluster, monkeypatch, failures):
    monkeypatch.setattr(limits, "MEDIA_BYTES", 1000)
    await allowing(cluster, "127.0.0.1")
    async with replying(*failures, PICTURE_REPLY) as (url, requests):
        assert await ask(cluster, url) == await ask(cluster, b"p" * 800)
    assert len(requests) == len(failures) + 1


@pytest.mark.parametrize(
    ("failure", "attempts"), [(reply(503), 2), (reply(503, "Retry-After: 60"), 1), (reply(403), 1), (reply(501), 1)]
)
async def test_a_lasting_failure_ends_the_attempts(cluster, monkeypatch, failure, attempts):
    monkeypatch.setattr(limits, "FETCH_ATTEMPTS", 2)
    await allowing(cluster, "127.0.0.1")
    async with replying(failure) as (url, requests):
        with pytest.raises(ServeError, match=f"answered with HTTP {failure[9:12].decode()}"):
            await ask(cluster, url)
    assert len(requests) == attempts


SIGNED = "/a//b/%7e/shot%281%29%2C10%3a30(2),.png?type=image%2Fpng&sig=a%2Bb+c%3D&list[]=x|y"


@pytest.mark.parametrize(
    ("written", "sent"),
    [(SIGNED, SIGNED), ("/é 100%.png?q=é#part", "/%C3%A9%20100%25.png?q=%C3%A9")],
    ids=["signed", "typed"],
)
async def test_a_url_is_sent_as_written_under_our_name_also_after_redirects(cluster, written, sent):
    await allowing(cluster, "127.0.0.1")
    async with (
        replying(reply(307, f"Location: {written}"), PICTURE_REPLY) as (second, later),
        replying(reply(302, f"Location: {second}{written}")) as (first, earlier),
    ):
        await ask(cluster, first + written)
    assert [request.split()[1] for request in earlier + later] == [sent] * 3
    assert all("\r\nUser-Agent: pdserve/" in request for request in earlier + later)


async def test_allowed_domains_narrow_access_also_after_a_redirect(cluster):
    await cluster.start(worker={"allowed_media_hosts": ["127.0.0.0/8"], "allowed_media_domains": ["localhost"]})
    with (
        file_server(lambda *_: b"secret") as (other, asked),
        file_server(lambda path, _: other if path == "/away" else b"picture") as (url, _),
    ):
        url = url.replace("127.0.0.1", "localhost")
        assert await ask(cluster, url) == await ask(cluster, b"picture")
        for refused in (other, url + "/away"):
            with pytest.raises(ServeError, match=r"127\.0\.0\.1 is not among .* --allowed-media-domains"):
                await ask(cluster, refused)
    assert not asked
