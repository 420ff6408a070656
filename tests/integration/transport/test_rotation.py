"""Keys and certificates change under a running router and its workers."""

import asyncio
import shutil
import ssl
from collections import Counter

import aiohttp
import pytest

from pdserve.client import AsyncClient, Kind, ServeError, Tls
from pdserve.transport import file_watch
from tests.support import certificates
from tests.support.cluster import text, until
from tests.support.records import recorded


@pytest.fixture
def logged(monkeypatch):
    """Waits for a message about a reload, and forgets it."""

    async def wait(message, times=1):
        await until(lambda: [each.getMessage() for each in records].count(message) >= times)
        records[:] = [each for each in records if each.getMessage() != message]

    monkeypatch.setattr(file_watch, "POLL_SECONDS", 0.02)
    with recorded("pdserve.transport.file_watch") as records:
        yield wait


def tls(files):
    return Tls(files.cert, files.key, files.ca, certificates.NAME)


def replace(file, data):
    (beside := file.with_suffix(".new")).write_bytes(data)
    beside.replace(file)


async def over_grpc(cluster, files, key):
    async with AsyncClient(cluster.router.address, api_key=key, tls=tls(files), max_retries=0) as client:
        return (await client.complete(text("say: hi"), timeout=60)).text


async def over_http(cluster, files, key):
    trust = ssl.create_default_context(cafile=files.ca)
    trust.load_cert_chain(files.cert, files.key)
    trust.verify_flags = ssl.VERIFY_DEFAULT
    async with cluster.session.post(
        cluster.router.url.replace("http", "https") + "/v1/completions",
        json={"prompt": "say: hi"},
        headers={"x-api-key": key, "Connection": "close"},
        ssl=trust,
        server_hostname=certificates.NAME,
        raise_for_status=True,
    ) as response:
        return (await response.json())["choices"][0]["text"]


async def test_keys_certificates_and_their_authority_rotate_under_load_with_no_failed_request(
    cluster, tmp_path, logged
):
    old, new, live = (certificates.issue(tmp_path / name) for name in ("old", "new", "live"))
    shutil.copytree(old.ca.parent, live.ca.parent, dirs_exist_ok=True)
    new_ca, both = new.ca.read_bytes(), old.ca.read_bytes() + new.ca.read_bytes()
    for files in (old, new):
        files.ca.write_bytes(both)
    (keys := tmp_path / "keys").write_text("old\n")
    await cluster.start(worker={"tls": tls(live)}, tls=tls(live), worker_tls=tls(live), api_key_file=keys)

    using, done, stop = (old, "old"), Counter(), asyncio.Event()

    async def load(number, ask):
        """Each request makes its own connection, and so its own handshake."""
        while not stop.is_set():
            assert await ask(cluster, *using) == "hi"
            done[number] += 1

    async def every_caller_has_gone_round():
        before = done.copy()
        await until(lambda: all(done[number] > before[number] + 1 for number in range(4)), 60)

    async def change(files, key_lines=None):
        for file, data in files.items():
            replace(file, data)
        if key_lines:
            replace(keys, key_lines)
            await logged("reloaded the API keys")
        await logged("reloaded the certificates", times=3)
        await every_caller_has_gone_round()

    # This one is open throughout, and its key and its authority are both withdrawn meanwhile.
    held, release = cluster.decode.at("step", lambda: release.wait()), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        long = tasks.create_task(over_grpc(cluster, *using))
        await until(held.is_set)
        for number, ask in enumerate([over_http, over_grpc] * 2):
            tasks.create_task(load(number, ask))
        await every_caller_has_gone_round()
        await change({live.ca: both}, b"old\nnew name=next\n")
        await change({live.cert: new.cert.read_bytes(), live.key: new.key.read_bytes()})
        using = (new, "new")
        await every_caller_has_gone_round()
        await change({live.ca: new_ca}, b"new name=next\n")
        stop.set()
        release.set()
    assert long.result() == "hi"
    await until(lambda: cluster.router.metric("pdserve_requests_total", outcome="ok") == done.total() + 1)
    assert not cluster.router.metric("pdserve_resumes_total")

    new.ca.write_bytes(new_ca)
    assert await over_http(cluster, new, "new") == await over_grpc(cluster, new, "new") == "hi"
    for files, key, kind in ((new, "old", Kind.UNAUTHENTICATED), (old, "new", Kind.UNAVAILABLE)):
        with pytest.raises(aiohttp.ClientError):
            await over_http(cluster, files, key)
        with pytest.raises(ServeError) as caught:
            await over_grpc(cluster, files, key)
        assert caught.value.kind is kind

    # The router dialled this address with the old certificate, which a restarted worker does not know.
    await cluster.decode.kill()
    await cluster.joined(await cluster.worker("decode", port=cluster.decode.config.port, tls=tls(new)))
    assert await over_grpc(cluster, new, "new") == "hi"


@pytest.mark.parametrize("setting", ["api_key_file", "admin_key_file"])
@pytest.mark.parametrize(
    ("rest", "kept"),
    [
        (b"", False),
        (None, False),
        (b"# nobody\n", False),
        (b"two words\n", False),
        (b"two words\nkept\n", True),
        (b"kept\n\xff\xfe\n", True),
        (b"kept\nfir", True),
        ("kept\n".encode("utf-16"), True),
    ],
)
async def test_a_key_that_is_taken_out_stops_working_whatever_is_left(cluster, tmp_path, logged, setting, rest, kept):
    (keys := tmp_path / "keys").write_text("first\nkept\n")
    await cluster.start(**{setting: keys})
    method, path = ("GET", "/v1/models") if setting == "api_key_file" else ("POST", "/reset_prefix_cache")
    reloaded = f"reloaded the {'API' if setting == 'api_key_file' else 'admin'} keys"

    async def opens(key):
        async with cluster.session.request(method, cluster.router.url + path, headers={"x-api-key": key}) as response:
            return response.status != 401

    assert await opens("first")
    keys.unlink() if rest is None else replace(keys, rest)
    await logged(reloaded)
    assert [await opens(key) for key in ("first", "fir", "", "two", "kept")] == [False, False, False, False, kept]
    replace(keys, b"second")
    await logged(reloaded)
    assert [await opens(key) for key in ("first", "second")] == [False, True]


async def test_a_certificate_whose_key_has_not_come_yet_is_not_used(cluster, tmp_path, logged):
    live, other = (certificates.issue(tmp_path / name) for name in ("live", "other"))
    await cluster.start(tls=tls(live))
    before = shutil.copy(live.cert, tmp_path)
    replace(live.cert, other.cert.read_bytes())
    await logged("keeping the old certificates")
    live.cert = before
    assert await over_http(cluster, live, "") == await over_grpc(cluster, live, "") == "hi"
