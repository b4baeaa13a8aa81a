"""Who gets which status, and the dashboard and the alerts that show it."""

import json
import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from multigraft.server.client import Client
from multigraft.server.telemetry.metrics.families import MAX_ADAPTERS
from multigraft.server.telemetry.metrics.responses import ResponseMetrics
from multigraft.server.telemetry.record import Asked, RequestRecord
from tests.server.rig import LONG, rigged, until
from tests.server.telemetry.test_billing import abandoned, ask, key
from tests.server.telemetry.test_metrics import families

EXAMPLE = Path(__file__).parents[3] / "examples/monitoring"
TENANTS = """
tenants:
  acme: {keys: [acme], adapters: ["sql", "cold"], max_concurrent_requests: 1}
  staff: {keys: [staff], adapters: ["*"], admin: true}
"""
HTTP = "http_requests_total", "handler", "method", "status"
RESPONSES = "multigraft:responses_total", "tenant", "status"
ERRORS = "multigraft:adapter_errors_total", "tenant", "adapter", "status"
FINISHED = "multigraft:finished_samples_total", "tenant", "adapter", "finished_reason"


@pytest.fixture(scope="module")
def rig(tiny_model, make_adapter, tmp_path_factory):
    folder, adapter = tmp_path_factory.mktemp("adapters"), make_adapter(tiny_model)
    for name in ("sql", "cold", "secret"):
        (folder / name).symlink_to(adapter)
    (tenants := tmp_path_factory.mktemp("responses") / "tenants.yaml").write_text(TENANTS)
    with rigged(tiny_model, "--adapter-dir", folder, "--tenants", tenants) as rig:
        rig.http.headers.update(key("staff"))
        yield rig


def counts(rig, name, *labels):
    found = Counter()
    for sample in rig.server.samples(name):
        found[tuple(sample.labels.get(label, "") for label in labels)] += sample.value
    return found


@contextmanager
def adding(rig, series, wanted):
    """A response is counted just after its last byte is sent."""
    before = counts(rig, *series)
    yield
    until(lambda: (counts(rig, *series) - before).total() >= sum(wanted.values()))
    assert counts(rig, *series) - before == wanted


def test_the_usual_series_are_there_before_their_first_event(rig):
    assert counts(rig, *HTTP).keys() >= {("/v1/chat/completions", "POST", "5xx")}
    assert counts(rig, *RESPONSES).keys() >= {("", "500"), ("", "503")}


def test_each_response_counts_once_even_if_it_reaches_no_route(rig):
    statuses = {("", "401"): 1, ("acme", "403"): 1, ("acme", "404"): 2, ("acme", "200"): 1}
    statuses |= {("acme", "429"): 1, ("acme", "499"): 1}
    routes = {("/v1/completions", "POST", "4xx"): 3, ("/v1/completions", "POST", "2xx"): 1}
    routes |= {("none", "POST", "4xx"): 1, ("none", "GET", "4xx"): 1, ("none", "other", "4xx"): 1}
    with adding(rig, RESPONSES, statuses), adding(rig, HTTP, routes), adding(rig, ERRORS, {}):
        rig.http.get("/health")
        ask(rig, "nobody")
        rig.http.post("/v1/unload_lora_adapter", json={}, headers=key("acme"))
        for method in ("GET", "PURGE"):
            rig.http.request(method, f"/{method}", headers=key("acme"))
        ask(rig, "acme", "sql")
        with rig.pulled("slow"), abandoned(rig, "acme", model="sql", max_tokens=LONG):
            until(lambda: rig.load()[0])
            ask(rig, "acme", "sql")
    rig.until_idle()


def test_an_adapter_that_gets_nothing_but_400s_shows(rig):
    with adding(rig, ERRORS, {("acme", "cold", "400"): 3}):
        ask(rig, "acme", "cold", max_tokens="many")
        ask(rig, "acme", "cold", temperature=-1)
        ask(rig, "acme", "cold", prompt=[1] * 10_000)


def test_pins_and_names_that_do_not_exist_take_no_label(rig):
    digest = ask(rig, "acme", "sql").json()["system_fingerprint"]
    wrong = "1" if digest[0] == "0" else "0"
    errors = {("acme", "sql", "404"): 1, ("acme", "(other)", "404"): 3}
    finished = {("acme", "sql", "length"): 3, ("acme", "", "length"): 1}
    with adding(rig, ERRORS, errors), adding(rig, FINISHED, finished):
        for model in (f"sql@{wrong}", "missing", f"missing@{digest}", "secret", "base"):
            ask(rig, "acme", model)
        ask(rig, "acme", f"sql@{digest}", n=3)
    assert not re.search("@|missing", rig.http.get("/metrics").text)


@pytest.mark.parametrize("reader", ["acme", "nobody"])
def test_only_an_admin_reads_names_and_all_read_the_sums(rig, reader):
    with adding(rig, ERRORS, {("staff", "secret", "400"): 1}):
        ask(rig, "staff", "secret")
        ask(rig, "staff", "secret", temperature=-1)
    names = [series[0] for series in (RESPONSES, ERRORS, FINISHED)]
    sums = [*map(rig.metric, names)]
    rig.http.headers.update(key(reader))
    try:
        assert not re.search("acme|staff|secret|sql|cold", rig.http.get("/metrics").text)
        assert [*map(rig.metric, names)] == sums
    finally:
        rig.http.headers.update(key("staff"))


def test_errors_stay_within_the_cap_of_their_tenant():
    metrics, usual = ResponseMetrics("base"), {"time": 0, "seconds": 0, "path": "", "route": ""}
    for tenant, name in [*(("a", str(n)) for n in range(MAX_ADAPTERS + 2)), ("b", "own")]:
        asked = Asked(name, [name], [name])
        metrics.add(RequestRecord(method="POST", status=400, tenant=tenant, asked=asked, **usual))
    [family] = [each for each in metrics.report(Client()) if "adapter_errors" in each.name]
    found = {(s.labels["tenant"], s.labels["adapter"]): s.value for s in family.samples}
    assert (len(found), found["a", "(other)"], found["b", "own"]) == (MAX_ADAPTERS + 2, 2, 1)


def queries():
    """Each query of the example, the text that shows its labels, and any name that records it."""
    for group in yaml.safe_load((EXAMPLE / "alerts.yml").read_text())["groups"]:
        for rule in group["rules"]:
            yield rule["expr"], str(rule.get("annotations")), rule.get("record")
    dashboard = json.loads((EXAMPLE / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"], target["legendFormat"], None
    for variable in dashboard["templating"]["list"]:
        if found := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            yield found[1], "{{" + found[2] + "}}", None


def test_the_example_names_only_metrics_and_labels_that_exist(rig):
    with adding(rig, ERRORS, {("acme", "sql", "400"): 1}):
        ask(rig, "acme", "sql")
        ask(rig, "acme", "sql", temperature=-1)
    labels = defaultdict(set, up={"job", "instance"})  # Prometheus adds these.
    for sample in (sample for family in families(rig) for sample in family.samples):
        labels[sample.name] |= {*sample.labels, *labels["up"]}
    for query, text, recorded in queries():
        groups = re.findall(r"\b(?:by|on) \((.*?)\)", query)
        rest = re.sub(r"\b(?:and|or|unless|offset)\b", "+", query)
        rest = re.sub(r' (?:by|on) \(.*?\) |\[.*?\]|".*?"', "", rest)
        selectors = re.findall(r"\b([a-z][\w:]*+)(?!\()(?:\{(.*?)\})?", rest)
        assert selectors
        named = {*re.findall(r"\w+", " ".join(groups))}
        named |= {*re.findall(r"(?:\{\{|\$labels\.)(\w+)", text)}
        for name, matchers in selectors:
            assert labels[name], f"no metric is called {name}"
            wanted = {*re.findall(r"\w+", matchers), *(named if name != "up" else ())}
            assert wanted <= labels[name], query
        if recorded:
            labels[recorded] = labels[selectors[0][0]]
