"""A URL is fetched again unless its own headers say otherwise."""

from email.utils import formatdate

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pdserve.client import Kind, ServeError
from scripts.samples import part, user

PAST, FUTURE = "Mon, 01 Jan 2001 00:00:00 GMT", "Fri, 01 Jan 2100 00:00:00 GMT"


class Host:
    def __init__(self):
        self.content, self.headers, self.statuses = b"cat", {}, []

    async def answer(self, request):
        if request.path == "/moved":
            raise web.HTTPFound("/picture")
        checks = (("If-None-Match", "ETag"), ("If-Modified-Since", "Last-Modified"))
        same = any(
            asked in request.headers and request.headers[asked] == self.headers.get(own) for asked, own in checks
        )
        self.statuses.append(304 if same else 200)
        return web.Response(status=self.statuses[-1], body=None if same else self.content, headers=self.headers)


@pytest.fixture
async def host(cluster):
    await cluster.start(worker={"allowed_media_hosts": ["127.0.0.1"]})
    app, host = web.Application(), Host()
    app.router.add_get("/{name}", host.answer)
    async with TestServer(app) as server:
        host.url = str(server.make_url("/picture"))
        yield host


async def said(cluster, source, **fields):
    return (await cluster.ask({"messages": user("Hi", part("image", source)), **fields}))["choices"][0]["text"]


@pytest.mark.parametrize(
    ("headers", "later"),
    [
        ({}, [200, 200]),
        ({"Cache-Control": "max-age=600"}, []),
        ({"Cache-Control": 'Private, MAX-AGE="600"'}, []),
        ({"Cache-Control": "max-age=" + "9" * 400}, []),
        ({"Expires": FUTURE}, []),
        ({"Expires": PAST}, [200, 200]),
        ({"Expires": "0"}, [200, 200]),
        ({"Expires": FUTURE, "Cache-Control": "max-age=0"}, [200, 200]),
        ({"Cache-Control": "max-age=600", "Age": "600"}, [200, 200]),
        ({"Cache-Control": "max-age=600", "Date": PAST}, [200, 200]),
        ({"Expires": PAST.replace("2001", "2002"), "Date": PAST}, [200, 200]),
        ({"Cache-Control": "max-age=soon"}, [200, 200]),
        ({"Cache-Control": "s-maxage=600"}, [200, 200]),
        ({"Cache-Control": "max-age=600", "Vary": "Accept, *"}, [200, 200]),
        ({"Cache-Control": "max-age=600, no-store", "ETag": '"1"'}, [200, 200]),
        ({"Cache-Control": "max-age=600, no-cache", "ETag": '"1"'}, [304, 304]),
        ({"ETag": 'W/"1"'}, [304, 304]),
        ({"Last-Modified": PAST}, [304, 304]),
        ({"Last-Modified": (now := formatdate(usegmt=True)), "Date": now}, [200, 200]),
    ],
)
async def test_the_headers_decide_whether_it_is_fetched_again(cluster, host, headers, later):
    host.headers = headers
    assert {await said(cluster, host.url) for _ in range(3)} == {await said(cluster, b"cat")}
    assert host.statuses == [200, *later]
    assert cluster.prefill.metric("pdserve_media_processed_total") == 1


async def test_a_changed_file_gets_its_own_answer(cluster, host):
    host.headers = {"ETag": '"1"'}
    cat = await said(cluster, host.url)
    host.content, host.headers = b"dog", {"ETag": '"2"'}
    assert await said(cluster, host.url) == await said(cluster, b"dog") != cat


async def test_a_confirmation_can_make_it_fresh_and_a_redirect_is_followed_each_time(cluster, host):
    host.headers, moved = {"ETag": '"1"'}, host.url.replace("picture", "moved")
    await said(cluster, moved)
    host.headers |= {"Cache-Control": "max-age=600"}
    await said(cluster, moved)
    await said(cluster, moved)
    assert host.statuses == [200, 304]


async def test_another_salt_fetches_for_itself(cluster, host):
    host.headers = {"Cache-Control": "max-age=600"}
    await said(cluster, host.url)
    await said(cluster, host.url, cache_salt="s")
    assert host.statuses == [200, 200]


async def test_a_resume_does_not_need_the_url_again(cluster, host):
    host.headers = {"Cache-Control": "no-store"}
    cluster.decode.at("step", ServeError(Kind.PREEMPTED, "scripted"), skip=3)
    assert await said(cluster, host.url) == await said(cluster, b"cat")
    assert host.statuses == [200] and cluster.router.metric("pdserve_resumes_total") == 1
