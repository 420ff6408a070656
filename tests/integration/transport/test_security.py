"""TLS, mutual TLS and API keys."""

import ssl

import aiohttp
import pytest

from pdserve.client import AsyncClient, Kind, ServeError, Tls
from tests.support import certificates
from tests.support.cluster import text, until


@pytest.fixture
def files(tmp_path):
    return certificates.issue(tmp_path / "ours")


def mutual(files):
    return Tls(files.cert, files.key, files.ca, certificates.NAME)


async def test_mutual_tls_on_every_hop(cluster, files, tmp_path):
    await cluster.start(worker={"tls": mutual(files)}, tls=mutual(files), worker_tls=mutual(files))
    async with AsyncClient(cluster.router.address, tls=mutual(files), max_retries=0) as client:
        assert (await client.complete(text("say: hi"))).text == "hi"
    other = certificates.issue(tmp_path / "theirs")
    for tls in (
        None,
        Tls(None, None, files.ca, certificates.NAME),
        Tls(other.cert, other.key, files.ca, certificates.NAME),
    ):
        async with AsyncClient(cluster.router.address, tls=tls, max_retries=0) as client:
            with pytest.raises(ServeError) as caught:
                await client.complete(text())
        assert caught.value.kind is Kind.UNAVAILABLE

    url = cluster.router.url.replace("http", "https") + "/v1/models"
    anonymous, known = (ssl.create_default_context(cafile=files.ca) for _ in range(2))
    known.load_cert_chain(files.cert, files.key)
    anonymous.verify_flags = known.verify_flags = ssl.VERIFY_DEFAULT
    async with cluster.session.get(url, ssl=known, server_hostname=certificates.NAME) as response:
        assert response.status == 200
    with pytest.raises(aiohttp.ClientError):
        await cluster.session.get(url, ssl=anonymous, server_hostname=certificates.NAME)


async def test_a_worker_with_the_wrong_name_is_left_out(cluster, files):
    await cluster.worker("decode", tls=mutual(files))
    await cluster.add_router(worker_tls=Tls(files.cert, files.key, files.ca, "other.test"))
    (member,) = cluster.router.router.pool.connections
    await until(lambda: "other.test" in member.problem or "verif" in member.problem.lower())
    assert not cluster.router.serving()


async def test_api_keys_guard_both_fronts_and_not_the_probes(cluster):
    await cluster.start(api_keys=["one", "two"])
    for header in ("", "Bearer three", "Basic one", "Bearer é"):
        assert (await cluster.refusal({"prompt": "x"}, headers={"Authorization": header}))["code"] == 401
    assert (await cluster.ask({"prompt": "say: hi"}, headers={"Authorization": "bearer two"}))["choices"][0][
        "text"
    ] == "hi"
    for path, status in {"/v1/models": 401, "/health": 200, "/ready": 200, "/metrics": 200}.items():
        async with cluster.session.get(cluster.router.url + path) as response:
            assert response.status == status
    with pytest.raises(ServeError) as caught:
        await cluster.client.complete(text())
    assert caught.value.kind is Kind.UNAUTHENTICATED
    async with AsyncClient(cluster.router.address, api_key="one", max_retries=0) as client:
        assert (await client.complete(text("say: hi"))).text == "hi"


@pytest.mark.parametrize("protected", [False, True])
async def test_binding_beyond_loopback_without_authentication_warns(cluster, files, monkeypatch, caplog, protected):
    for module in ("fronts", "worker"):
        monkeypatch.setattr(f"pdserve.{module}.server.is_loopback", lambda _: False)
    tls = mutual(files) if protected else None
    await cluster.start(0, 1, worker={"tls": tls}, worker_tls=tls, api_keys=["key"] * protected)
    assert caplog.text.count("anyone who can reach") == (0 if protected else 2)
