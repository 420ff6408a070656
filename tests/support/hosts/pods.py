"""Runs the pods of a shape's InferencePool, each in a network namespace, with the manifests' own arguments."""

import contextlib
import http.client
import json
from dataclasses import dataclass

from pdserve.cli.up.children import PDSERVE, Child
from scripts.processes import sum_of_samples, wait_until
from tests.support import certificates
from tests.support.hosts import manifests
from tests.support.hosts.namespaces import Network

KEY = "secret-key"
_START_SECONDS = 400


@dataclass
class Pod:
    address: str
    template: dict

    @property
    def labels(self):
        return self.template["metadata"]["labels"]

    def port(self, name):
        return next(found[name] for found in map(manifests.ports, self.template["spec"]["containers"]) if name in found)


class Site:
    """`pods` are ready once it is made. Requests come from a host of their own, named "outside"."""

    def __init__(self, exits, folder, shape, replicas, model, engine_flags):
        self.shape, self.network = shape, Network(exits)
        self._exits, self._folder, self._children = exits, folder, []
        (pool,) = shape.all("InferencePool")
        templates = shape.selected(pool["spec"]["selector"]) * replicas
        # These addresses exist only inside the test's own namespaces.
        self.pods = [Pod(f"10.78.0.{number}", template) for number, template in enumerate(templates, 2)]
        self.network.add("outside", "10.78.0.1")
        self._write_names()
        secrets = self._secrets()
        for pod in self.pods:
            self.network.add(pod.address, pod.address)
            for container in pod.template["spec"]["containers"]:
                given = manifests.arguments(container, {"MODEL": model, "MAX_MODEL_LEN": "0", "POD_IP": pod.address})
                # The context length is the engine's to give: the scripted one has no such flag.
                split = [each.partition("=") for each in given if not each.startswith("--max-model-len")]
                line = [flag + sign + secrets.get(value, value) for flag, sign, value in split]
                self.start(pod.address, [*PDSERVE, *line, *engine_flags * (line[0] != "router")])
        for pod in self.pods:
            for container in pod.template["spec"]["containers"]:
                probe = container["readinessProbe"]["httpGet"]
                self.wait_for(pod.address, pod.port(probe["port"]), probe["path"])

    def _write_names(self):
        lines = ["127.0.0.1 localhost"]
        for service in self.shape.all("Service"):
            if service["spec"].get("clusterIP") == "None":
                own = [pod for pod in self.pods if service["spec"]["selector"].items() <= pod.labels.items()]
                lines += [f"{pod.address} {service['metadata']['name']}" for pod in own]
        (self._folder / "hosts").write_text("\n".join(lines) + "\n")

    def _secrets(self):
        """What stands in for each value that names a secret."""
        files = certificates.issue(self._folder)
        (key := self._folder / "key").write_text(KEY)
        paths = {"/tls/tls.crt": files.cert, "/tls/tls.key": files.key, "/tls/ca.crt": files.ca, "/api-key/key": key}
        return {"pdserve": certificates.NAME} | {name: str(path) for name, path in paths.items()}

    def start(self, host, command):
        name = f"{host}-{len(self._children)}"
        line = [*self.network.on(host, names=self._folder / "hosts"), *command]
        self._children.append(child := Child(name, line, self._folder / f"{name}.log"))
        self._exits.callback(child.kill)

    def wait_for(self, address, port, path):
        def answers():
            for child in self._children:
                assert child.alive, "\n".join(child.tail()[-20:])
            with contextlib.suppress(ConnectionError), self.send(address, port, path) as response:
                return response.status == 200

        wait_until(answers, _START_SECONDS, f"{address}:{port}{path}")

    @contextlib.contextmanager
    def send(self, address, port, path, body=None, headers=()):
        with contextlib.closing(http.client.HTTPConnection(address, port)) as connection:
            connection.sock = self.network.connect("outside", (address, port))
            sent = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}", **dict(headers)}
            connection.request("POST" if body else "GET", path, body and json.dumps(body), sent)
            with connection.getresponse() as response:
                yield response

    def metric(self, pod, port_name, name, **labels):
        with self.send(pod.address, pod.port(port_name), "/metrics") as response:
            return sum_of_samples(response.read().decode(), name, labels)
