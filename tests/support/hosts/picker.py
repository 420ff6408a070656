"""Plays llm-d's picker and its gateway. All that it knows of pdserve comes from the manifests."""

import contextlib

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.hosts.manifests import selects
from tests.support.http import route

# What llm-d reads from a pod whose engine its configuration does not list.
VLLM_METRICS = {
    "queuedRequestsSpec": "vllm:num_requests_waiting",
    "runningRequestsSpec": "vllm:num_requests_running",
    "kvUsageSpec": "vllm:kv_cache_usage_perc",
    "cacheInfoSpec": "vllm:cache_config_info",
}
HEADERS = ("x-prefiller-host-port", "x-llm-d-prefiller-host-port")


class Picker:
    def __init__(self, site):
        self._site = site
        (pool,) = site.shape.all("InferencePool")
        (self.port,) = (each["number"] for each in pool["spec"]["targetPorts"])
        self._pods = [pod for pod in site.pods if selects(pool["spec"]["selector"], pod.template)]
        (self._own,) = site.shape.selected({"matchLabels": {"app": pool["spec"]["endpointPickerRef"]["name"]}})
        config = yaml.safe_load(site.shape.one("ConfigMap", "pdserve-picker")["data"]["picker-config.yaml"])
        self.plugins = {plugin["type"]: plugin.get("parameters") for plugin in config["plugins"]}
        self._engines = {each.pop("name"): each for each in self.plugins["core-metrics-extractor"]["engineConfigs"]}

    def pods(self, role):
        return [pod for pod in self._pods if pod.labels.get("llm-d.ai/role", "decode") == role]

    def may_reach(self, pod, port):
        return self._site.shape.admits(self._own, pod.template, port)

    def scrape(self, pod):
        """The sample for each thing that it wants to know, where the pod has one. It sends no API key."""
        assert self.may_reach(pod, self.port)
        with self._site.send(pod.address, self.port, "/metrics", headers={"Authorization": ""}) as response:
            found = {each.name: each.samples for each in text_string_to_metric_families(response.read().decode())}
        wanted = self._engines.get(pod.labels.get("llm-d.ai/engine-type"), VLLM_METRICS)
        return {what: found[name][0] for what, name in wanted.items() if name in found}

    def load(self, pod):
        found = self.scrape(pod)
        return found["queuedRequestsSpec"].value, found["kvUsageSpec"].value

    def pick(self, role):
        return min(self.pods(role), key=self.load)

    @contextlib.contextmanager
    def send(self, body, prefill, decode, headers=HEADERS):
        named = dict.fromkeys(headers, f"{prefill.address}:{self.port}")
        with self._site.send(decode.address, self.port, route(body), body, named) as response:
            assert response.status == 200, response.read()
            yield response
