"""A real kube-apiserver with etcd, on loopback. It has no kubelet, so no container ever runs."""

import json
import secrets
import subprocess
import time

import yaml

from pdserve.transport import net
from tests.operations import programs
from tests.support import certificates


class ControlPlane:
    """Every client gets `kubeconfig`, so that none can reach a cluster of the user's."""

    def __init__(self, exits, folder):
        self._folder = folder
        self.kubeconfig = folder / "kubeconfig"
        store, peer = (f"http://127.0.0.1:{net.free_port()}" for _ in range(2))
        flags = [f"--data-dir={folder / 'etcd'}", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
        flags += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        programs.start(exits, folder, "etcd", [*flags, f"--initial-cluster=default={peer}"])

        port, token, files = net.free_port(), secrets.token_hex(), certificates.issue(folder)
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "tls-server-name": certificates.NAME}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {**server, "certificate-authority": str(files.ca)}}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))
        flags = [
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            # The reconciler refuses a loopback address.
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={files.cert}",
            f"--tls-private-key-file={files.key}",
            f"--token-auth-file={folder / 'tokens'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={files.cert}",
            f"--service-account-signing-key-file={files.key}",
            "--service-cluster-ip-range=10.79.0.0/24",
            # Only a kubelet's reports would take the taint off a new node.
            "--disable-admission-plugins=TaintNodesByCondition",
        ]
        programs.start(exits, folder, "kube-apiserver", flags, lambda: not self.run("get", "--raw=/readyz").returncode)

    def start(self, exits, name, *flags):
        """Adds the scheduler or the controller manager."""
        common = [f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
        programs.start(exits, self._folder, name, [*common, *flags])

    def run(self, *arguments, objects=()):
        own = [programs.find("kubectl"), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._folder / 'cache'}"]
        given = yaml.safe_dump_all(objects)
        return subprocess.run([*own, *arguments], input=given, capture_output=True, text=True, timeout=120)

    def kubectl(self, *arguments, objects=()):
        done = self.run(*arguments, objects=objects)
        assert not done.returncode, done.stderr
        return done.stdout

    def apply(self, namespace, objects, *flags):
        """An unknown field is an error, and so is a warning."""
        strict = ["--server-side", "--validate=strict", "--warnings-as-errors"]
        self.kubectl("apply", f"--namespace={namespace}", *strict, *flags, "--filename=-", objects=objects)

    def list(self, namespace, kind):
        return json.loads(self.kubectl("get", kind, f"--namespace={namespace}", "--output=json"))["items"]

    def add_namespace(self, name):
        self.kubectl("create", "namespace", name)
        self.apply(name, [{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}])

    def report(self, namespace, kind, name, status):
        """What a kubelet would say."""
        patch = f"--patch={json.dumps({'status': status})}"
        self.kubectl("patch", kind, name, f"--namespace={namespace}", "--subresource=status", "--type=merge", patch)

    def report_ready(self, namespace, pod):
        address = {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": time.strftime("%FT%TZ", time.gmtime())}
        self.report(namespace, "pod", pod, {"phase": "Running", "conditions": [ready], **address})

    def build(self, folder):
        """With the real kustomize."""
        return [*yaml.safe_load_all(self.kubectl("kustomize", str(folder)))]


def pod_of(template, name):
    return {**template, "apiVersion": "v1", "kind": "Pod", "metadata": {**template["metadata"], "name": name}}
