"""Keeps the files in docker/ in step with the server's settings, routes and metrics."""

import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from config.settings import Settings, variable
from server.http.keys import is_public
from tests.deploy.dockerfile import instructions
from tests.deploy.files import COMPOSE, DASHBOARD, DOCKER, QUERIES, ROOT

VARIABLES = {variable(name) for name in Settings.model_fields}
METRIC = re.compile(r"\b(?:vllm|octavo):(?!cpu\b|cuda\b)[a-z]\w+")
EXIT_SECONDS = 7  # after the drain: for clients to read their last event, and for the worker to end


@pytest.mark.parametrize("name", ["octavo", "octavo-gpu"])
def test_compose_passes_every_setting_on_and_outwaits_the_drain(name):
    service = COMPOSE["services"][name]
    ours = {name: value for name, value in service["environment"].items() if name.startswith("OCTAVO_")}
    fixed = {"OCTAVO_HOST": "0.0.0.0", "OCTAVO_PORT": "8000", "OCTAVO_DATA_DIR": "${OCTAVO_DATA_DIR-/data}"}
    assert ours == dict.fromkeys(VARIABLES) | fixed
    assert {"octavo": "data:/data", "octavo-gpu": "gpu-data:/data"}[name] in service["volumes"]
    drain, more = re.fullmatch(r"\$\{OCTAVO_SHUTDOWN_TIMEOUT:-(\d+)\}s(\d+)s", service["stop_grace_period"]).groups()
    assert int(drain) == Settings().shutdown_timeout and int(more) > EXIT_SECONDS


def test_the_example_settings_are_valid():
    example = re.findall(r"(?m)^#OCTAVO_(\w+)=(.*)", (DOCKER / "example.env").read_text())
    assert example and {f"OCTAVO_{name}" for name, _ in example} <= VARIABLES
    Settings(**{name.lower(): value for name, value in example if value})


def test_neither_image_runs_as_root_and_the_cpu_one_installs_no_system_package():
    for target in ("cpu", "cuda"):
        assert dict(instructions(target))["USER"] == "10001:10001"
    assert not [rest for _, rest in instructions("cpu") if "apt-get" in rest]


def test_every_metric_of_the_dashboard_and_the_deployment_page_exists(server):
    server.post("/v1/completions", prompt="One", max_tokens=2)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    for query in QUERIES:
        names = METRIC.findall(query)
        assert names and set(names) <= set(labels), query
        assert set(re.findall(r"(?:by \(|\{)(\w+)", query)) <= labels[names[0]], query
    documented = set(METRIC.findall((ROOT / "docs/deployment.md").read_text()))
    assert documented and documented <= set(labels)


def test_every_panel_reads_the_provisioned_data_source():
    [source] = yaml.safe_load((DOCKER / "grafana/datasource.yaml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"]} == {source["uid"]}


def test_the_manifests_probes_answer_without_a_key_and_its_grace_outwaits_the_drain(server):
    deployment, _ = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    settings = Settings(**{each["name"].removeprefix("OCTAVO_").lower(): each["value"] for each in container["env"]})
    [port] = container["ports"]
    assert port["containerPort"] == settings.port
    for kind, path in {"startup": "/health", "readiness": "/health", "liveness": "/health/live"}.items():
        assert container[f"{kind}Probe"]["httpGet"] == {"path": path, "port": port["name"]}
        assert is_public(path, settings) and server.http.get(path).status_code == 200
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.shutdown_timeout + EXIT_SECONDS
