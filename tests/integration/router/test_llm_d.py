"""llm-d's picker, played against the manifests' pods in network namespaces, with scripted engines."""

import contextlib
import json

import pytest

from scripts.processes import wait_until
from tests.support.hosts.manifests import Shape
from tests.support.hosts.picker import HEADERS, VLLM_METRICS, Picker
from tests.support.hosts.pods import Site

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,eA=="}}
WITH_A_PICTURE = {"messages": [{"role": "user", "content": [PICTURE]}], "max_tokens": 2}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with contextlib.ExitStack() as exits:
        flags = ["--engine=scripted", "--step-ms=20"]
        made = Site(exits, tmp_path_factory.mktemp("pods"), Shape("llm-d"), 2, "m", flags)

        def joined():
            sidecars = Picker(made).pods("decode")
            return all(made.metric(pod, "router-metrics", "pdserve_workers", role="prefill") == 2 for pod in sidecars)

        wait_until(joined, 120, "the sidecars to find both prefill pods")
        yield made


def pictures_seen(site):
    """By each pod. Counting prompts would count the sidecars' warm-ups too."""
    return {pod.address: site.metric(pod, "metrics", "pdserve_media_items_total") for pod in site.pods}


@pytest.mark.parametrize("headers", [HEADERS[:1], HEADERS[1:], HEADERS], ids=["old", "new", "both"])
def test_prefill_runs_on_the_pod_that_the_picker_names(site, headers):
    picker = Picker(site)
    for decode in picker.pods("decode"):
        for prefill in picker.pods("prefill"):
            expected = pictures_seen(site)
            expected[prefill.address] += 1
            with picker.send(WITH_A_PICTURE, prefill, decode, headers) as response:
                assert json.load(response)["usage"]["completion_tokens"] == 2
            assert pictures_seen(site) == expected


def test_the_load_that_it_scrapes_leads_it_to_the_idle_pod(site):
    picker = Picker(site)
    pods = picker.pods("decode")
    endless = {"prompt": "x", "max_tokens": 30000, "stream": True}
    for busy, idle in (pods, pods[::-1]):
        with picker.send(endless, picker.pick("prefill"), busy):
            wait_until(lambda busy=busy, idle=idle: picker.load(busy) > picker.load(idle) == (0, 0), 60, "the load")
            assert picker.pick("decode") is idle
            found = picker.scrape(busy)
            assert found.keys() == VLLM_METRICS.keys()
            assert found["runningRequestsSpec"].value == 1
            assert all(int(found["cacheInfoSpec"].labels[name]) for name in ("block_size", "num_gpu_blocks"))
