"""A real Prometheus, with deploy/monitoring's job and rules. It finds its targets as pods of the control plane."""

import contextlib
import math

import httpx
import yaml

from pdserve.transport import net
from tests.operations import programs
from tests.support.hosts.manifests import MONITORING
from tests.support.http import CLIENT


class Prometheus:
    """It scrapes and evaluates more often than a real one. The rules are as they ship, waiting times included."""

    def __init__(self, exits, folder, plane):
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] = {"evaluation_interval": "2s"}
        config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
        (job,) = config["scrape_configs"]
        job["scrape_interval"] = "3s"
        job["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(plane.kubeconfig)
        (file := folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{net.free_port()}"
        flags = [f"--config.file={file}", f"--storage.tsdb.path={folder / 'data'}"]
        programs.start(exits, folder, "prometheus", [*flags, f"--web.listen-address={self._address}"], self._ready)

    def _ready(self):
        with contextlib.suppress(httpx.TransportError):
            return CLIENT.get(f"http://{self._address}/-/ready").is_success

    def _get(self, path, **params):
        response = CLIENT.get(f"http://{self._address}/api/v1/{path}", params=params)
        assert response.is_success, response.text
        return response.json()["data"]

    def query(self, text):
        """The labels of each series that has a number now."""
        found = self._get("query", query=text)["result"]
        return [each["metric"] for each in found if math.isfinite(float(each["value"][1]))]

    def rules(self):
        return [rule for group in self._get("rules")["groups"] for rule in group["rules"]]

    def alerts(self, namespace, state="pending|firing"):
        """Those that have been in that state at any time."""
        found = self.query(f'last_over_time(ALERTS{{namespace="{namespace}",alertstate=~"{state}"}}[1h])')
        return {each["alertname"] for each in found}
