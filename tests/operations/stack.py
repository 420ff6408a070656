"""Scripted workers and routers on loopback, listed as pods of one namespace so that Prometheus finds them."""

import concurrent.futures
import copy
import threading
from urllib.parse import urlsplit

from scripts.processes import Fleet
from tests.operations.control_plane import pod_of
from tests.support.hosts.manifests import Shape


class Stack:
    def __init__(self, exits, folder, plane, namespace, shape="fleet"):
        self._exits, self._plane, self._namespace, self._shape = exits, plane, namespace, Shape(shape)
        self._fleet = exits.enter_context(Fleet(folder / namespace))
        plane.add_namespace(namespace)

    def worker(self, role, *flags, **options):
        return self._fleet.worker(role, "m", "--engine=scripted", "--step-ms=50", *flags, **options).wait_ready()

    def router(self, prefill, decode, *flags):
        return self._fleet.router(prefill, decode, "--placement=split", *flags).wait_ready()

    def pod(self, role, **processes):
        """The manifests' pod of that role, with each container's metrics port pointed at its process."""
        template = copy.deepcopy(self._shape.one("Deployment", f"pdserve-{role}")["spec"]["template"])
        for container in template["spec"]["containers"]:
            number = urlsplit(processes[container["name"]].url).port
            (metrics,) = (port for port in container["ports"] if port["name"].endswith("metrics"))
            # The other ports go, so that no mistake in the job can scrape whatever has them on this machine.
            container["ports"] = [{**metrics, "containerPort": number}]
        self._plane.apply(self._namespace, [pod_of(template, name := f"{role}-{number}")])
        self._plane.report_ready(self._namespace, name)

    def fleet(self, prefill, decode, *router_flags):
        """Adds a router for these workers, and lists them all."""
        router = self.router(prefill, decode, *router_flags)
        for role, processes in {"prefill": prefill, "decode": decode, "router": [router]}.items():
            for process in processes:
                self.pod(role, **{role: process})
        return router

    def keep(self, call):
        """Calls it again and again until the stack stops."""
        stop, pool = threading.Event(), concurrent.futures.ThreadPoolExecutor(1)

        def repeat():
            while not stop.wait(0.5):
                call()

        self._exits.enter_context(pool)
        self._exits.callback(pool.submit(repeat).result)
        self._exits.callback(stop.set)
