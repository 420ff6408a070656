"""Addresses are only classified here. Nothing connects to them."""

import pytest

from pdserve.worker.media.url_policy import HostPolicy
from pdserve_engine.errors import SetupError

INTERNAL = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 224.0.0.1 255.255.255.255
    ::1 :: fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1::"""


@pytest.mark.parametrize("address", INTERNAL.split())
def test_internal_addresses_are_refused_in_every_spelling(address):
    assert not HostPolicy().allows_address(address)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"])
def test_public_addresses_are_allowed(address):
    assert HostPolicy().allows_address(address)


def test_an_allowed_network_opens_only_itself():
    policy = HostPolicy(["10.1.0.0/16", "Media.Internal."])
    assert (
        policy.allows_address("10.1.2.3")
        and policy.allows_address("::ffff:10.1.2.3")
        and not policy.allows_address("10.2.0.1")
    )
    assert policy.allows_name("media.internal") and not policy.allows_name("evil.media.internal")


@pytest.mark.parametrize("entry", ["", "host:80", "http://host", "*.internal", "a,b", "10.0.0.0/99"])
def test_an_entry_that_could_never_match_is_refused(entry):
    with pytest.raises(SetupError, match="--allow-media-host"):
        HostPolicy([entry])


def test_allowed_domains_shut_out_every_other_host_and_open_none():
    policy = HostPolicy(only=["Media.Example", "bücher.example", "[::1]"])
    assert not any(map(policy.excludes, ["media.example.", "xn--bcher-kva.example", "::1"]))
    assert all(map(policy.excludes, ["a.media.example", "media.example.org", "example"]))
    assert not policy.allows_address("::1") and not policy.allows_name("media.example")


@pytest.mark.parametrize("entry", ["", "host:80", "https://host", "*.example", "a,b", "10.0.0.0/8"])
def test_a_domain_that_could_never_match_is_refused(entry):
    with pytest.raises(SetupError, match="--allowed-media-domains"):
        HostPolicy(only=[entry])
