"""A real Prometheus watches several stacks at once. One is well, and each of the others has its own trouble."""

import contextlib
import json
import re
import secrets
import sys

import pytest
import yaml

from scripts.processes import wait_until
from scripts.samples import part
from tests.operations.prometheus import Prometheus
from tests.operations.stack import Stack
from tests.support.hosts.manifests import MONITORING
from tests.support.http import CLIENT, post

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,eA=="}}
FAILING = (sys.executable, "-m", "tests.operations.failing_worker")
TEXT = {"prompt": "a prompt that is not short", "max_tokens": 3}
PANELS = [each for each in json.loads((MONITORING / "dashboard.json").read_text())["panels"] if each["type"] != "row"]
FIRING = {
    "killed": {"PdserveWorkerLost", "PdserveProcessDown"},
    "overloaded": {"PdserveOverloaded"},
    "stranded": {"PdserveNoWorker", "PdserveRequestsFailing"},
    "failing": {"PdserveMediaReprocessed"},
    "sick": {"PdserveWorkerOut"},
}
# These wait for longer than the tests run, or their trouble does not last. Only their conditions are seen to hold.
PENDING = {
    "": {"PdserveNoRouter"},
    "overloaded": {"PdserveQueueing"},
    "stranded": {"PdserveWorkerLeftOut", "PdservePrefillCacheFull"},
    "failing": {"PdservePreempting", "PdserveTransfersFailing", "PdserveHandoffsExpiring", "PdserveMediaForgotten"},
}


def chat(part):
    return {"messages": [{"role": "user", "content": [part]}], "max_tokens": 3}


def new_picture():
    return part("image", secrets.token_bytes(8))


def well(stack):
    """Sidecars, because each of them rightly leaves out the other's decode worker."""
    prefill = stack.worker("prefill")
    stack.pod("prefill", prefill=prefill)
    for decode in (stack.worker("decode"), stack.worker("decode")):
        router = stack.router([prefill], [decode], "--sidecar")
        stack.pod("decode", decode=decode, router=router)

    def use():
        for headers in ({"x-prefiller-host-port": prefill.address}, {}):
            post(router, {**TEXT, "stream": True, "made_up": 1}, headers=headers).raise_for_status()
        post(router, chat(PICTURE), headers={"x-prefiller-host-port": prefill.address}).raise_for_status()
        CLIENT.get(router.url + "/v1/made-up")

    stack.keep(use)


def killed(stack, prometheus):
    decodes = [stack.worker("decode"), stack.worker("decode")]
    router = stack.fleet([stack.worker("prefill")], decodes)
    wait_until(lambda: len(prometheus.query('up{namespace="killed"} == 1')) == 4, 120, "a scrape of every process")
    body = {**TEXT, "max_tokens": 30000, "stream": True}
    with CLIENT.stream("POST", router.url + "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        max(decodes, key=lambda decode: decode.metric("pdserve_worker_requests")).child.kill()
        wait_until(lambda: router.metric("pdserve_resumes_total"), 60, "the resume")


def overloaded(stack):
    router = stack.fleet([stack.worker("prefill")], [stack.worker("decode", "--max-num-seqs=1")], "--max-queued=1")
    for _ in range(6):
        stack.keep(lambda: post(router, {**TEXT, "max_tokens": 40}))


def stranded(stack):
    """The router's only prefill worker dies. Another one runs, with a full cache, but the router was not told of it."""
    prefill = stack.worker("prefill")
    router = stack.fleet([prefill], [stack.worker("decode")], "--worker-wait=0")
    stack.pod("prefill", prefill=stack.worker("prefill", program=FAILING))
    prefill.child.kill()
    stack.keep(lambda: post(router, TEXT))


def failing(stack):
    router = stack.fleet([stack.worker("prefill")], [stack.worker("decode", program=FAILING)])
    stack.keep(lambda: [post(router, chat(part)) for part in (PICTURE, {"type": "image_url", "uuid": "unknown"})])


def sick(stack):
    decodes = [stack.worker("decode"), stack.worker("decode", "--max-num-seqs=13", program=FAILING)]
    encoder = f"--encode={stack.worker('encode').address}"
    router = stack.fleet([stack.worker("prefill")], decodes, encoder)
    stack.keep(lambda: [post(router, body) for body in (TEXT, chat(new_picture()))])


@pytest.fixture(scope="module")
def prometheus(plane, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    with contextlib.ExitStack() as exits:
        made = Prometheus(exits, folder, plane)
        wait_until(lambda: made.alerts(""), 60, "Prometheus to miss the routers")
        well(Stack(exits, folder, plane, "well", "sidecar"))
        killed(Stack(exits, folder, plane, "killed"), made)
        for trouble in (overloaded, stranded, failing, sick):
            trouble(Stack(exits, folder, plane, trouble.__name__))
        yield made


@pytest.mark.parametrize("namespace", FIRING)
def test_alerts_fire(prometheus, namespace):
    wait_until(lambda: FIRING[namespace] <= prometheus.alerts(namespace, "firing"), 300, "the alerts")


@pytest.mark.parametrize("namespace", PENDING)
def test_slow_alerts_see_their_trouble(prometheus, namespace):
    wait_until(lambda: PENDING[namespace] <= prometheus.alerts(namespace), 60, "the alerts")


def test_every_rule_evaluates_and_every_alert_is_tried(prometheus):
    wait_until(lambda: all(rule["health"] == "ok" for rule in prometheus.rules()), 60, "every rule to be evaluated")
    alerts = {rule["name"] for rule in prometheus.rules() if rule["type"] == "alerting"}
    assert alerts == set().union(*FIRING.values(), *PENDING.values())


def test_a_stack_that_is_well_has_no_alert(prometheus):
    wait_until(lambda: len(prometheus.query('up{namespace="well"} == 1')) == 5, 60, "a scrape of every process")
    assert not prometheus.alerts("well", "firing")
    wait_until(lambda: not prometheus.query('ALERTS{namespace="well"}'), 60, "the alerts to clear")


def test_the_gauges_that_sidecars_repeat_for_the_picker_are_dropped(prometheus):
    wait_until(lambda: prometheus.query('pdserve_workers{namespace="well"}'), 60, "a scrape of a sidecar")
    assert not prometheus.query("vllm:num_requests_running")


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_returns_data_with_its_legends_labels(prometheus, panel):
    for target in panel["targets"]:
        text = target["expr"].replace("$namespace", ".*").replace("$__rate_interval", "1m")
        wait_until(lambda text=text: prometheus.query(text), 30, text)
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= prometheus.query(text)[0].keys()


def test_the_autoscalers_queries_return_data(prometheus):
    rules = yaml.safe_load((MONITORING / "adapter.yaml").read_text())["rules"]
    for rule in rules["custom"] + rules["external"]:
        wait_until(lambda rule=rule: prometheus.query(rule["seriesQuery"]), 60, rule["seriesQuery"])
        for name in re.findall(r"pdserve_\w+", rule["seriesQuery"]):
            text = rule["metricsQuery"].replace("<<.Series>>", name).replace("<<.GroupBy>>", "pod")
            assert prometheus.query(text.replace("<<.LabelMatchers>>", 'namespace="well"'))
