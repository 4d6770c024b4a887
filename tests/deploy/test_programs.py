"""The files in docker/, as Compose, hadolint and Prometheus read them."""

import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from config.settings import Settings, variable
from tests.deploy.files import DOCKER, QUERIES, program, run
from tests.e2e.live import LiveServer, clean_environment, wait_until

pytestmark = pytest.mark.deploy

GIVEN = {variable(name): f"value of {name}" for name in Settings.model_fields}
GIVEN |= {"OCTAVO_HOST": "0.0.0.0", "OCTAVO_PORT": "9123", "OCTAVO_SHUTDOWN_TIMEOUT": "100.5"}


@pytest.fixture
def services(tmp_path):
    """Resolves a copy of the folder, which has no .env of the developer's."""
    shutil.copytree(DOCKER, tmp_path / "docker", ignore=shutil.ignore_patterns(".env"))

    def resolve(*flags, env=None):
        command = [program("docker-compose"), "-f", "docker/compose.yaml", *flags, "config", "--format", "json"]
        return json.loads(run(*command, env=clean_environment(env), cwd=tmp_path))["services"]

    return resolve


def test_hadolint_accepts_the_dockerfile():
    run(program("hadolint"), DOCKER / "Dockerfile")


def test_profiles_add_services_whose_ports_are_distinct_and_on_loopback(services):
    assert set(services()) == {"octavo"}
    assert set(services("--profile", "gpu")) == {"octavo", "octavo-gpu"}
    assert set(services("--profile", "monitoring")) == {"octavo", "prometheus", "grafana"}
    every = services("--profile", "*").values()
    ports = sorted((port["host_ip"], port["published"]) for service in every for port in service["ports"])
    assert ports == [("127.0.0.1", port) for port in ("3000", "8000", "8001", "9090")]
    mounts = [volume for service in every for volume in service["volumes"] if volume["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).is_file() for mount in mounts)


@pytest.mark.parametrize("place", ["shell", "docker/.env", ".env"])
def test_every_setting_reaches_the_container_but_host_and_port_move_the_published_port(services, tmp_path, place):
    if place != "shell":
        (tmp_path / place).write_text("".join(f"{name}={value}\n" for name, value in GIVEN.items()))
    flags = ["--env-file", place] if place == ".env" else []
    resolved = services("--profile", "gpu", *flags, env=GIVEN if place == "shell" else None)
    for service in resolved.values():
        ours = {name: value for name, value in service["environment"].items() if name.startswith("OCTAVO_")}
        assert ours == GIVEN | {"OCTAVO_PORT": "8000"}
        assert service["stop_grace_period"] == "1m55.5s"
    [port] = resolved["octavo"]["ports"]
    assert (port["host_ip"], port["published"], port["target"]) == ("0.0.0.0", "9123", 8000)


def test_the_example_settings_resolve_once_uncommented(services, tmp_path):
    (tmp_path / "docker/.env").write_text(re.sub(r"(?m)^#(?=\w)", "", (DOCKER / "example.env").read_text()))
    assert services("--profile", "*")["octavo"]["environment"]["OCTAVO_QUANTIZATION"] == "int8"


@pytest.mark.parametrize("keys", ["", "first,second", "ops: first,second"])
def test_prometheus_scrapes_a_server_and_answers_every_query_of_the_dashboard(services, tmp_path, keys):
    service = services("--profile", "monitoring", env={"OCTAVO_API_KEY": keys})["prometheus"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def moved(text):
        return re.sub(r"/tmp/|/etc/prometheus/|/(?=prometheus )", f"{tmp_path}/", text)

    with LiveServer(env={"OCTAVO_API_KEY": keys}) as server:
        config = moved((DOCKER / "prometheus.yaml").read_text()).replace("5s", "1s")
        (tmp_path / "prometheus.yaml").write_text(re.sub(r"\[.*\]", f'["127.0.0.1:{server.port}"]', config))
        command = [moved(word).replace("$$", "$") for word in service["entrypoint"]]
        env = service["environment"] | {"PATH": f"{Path(program('prometheus')).parent}:{os.environ['PATH']}"}
        with subprocess.Popen([*command, f"--web.listen-address={address}"], env=env) as prometheus:

            def answered():
                assert prometheus.poll() is None
                reply = server.http.post("/v1/completions", json={"prompt": "One"}, headers={"x-api-key": "second"})
                assert reply.status_code == 200
                url = f"http://{address}/api/v1/query"
                try:
                    replies = [httpx.get(url, params={"query": query}, trust_env=False) for query in QUERIES]
                except httpx.TransportError:
                    return False
                assert all(reply.status_code in (200, 503) for reply in replies)
                return all(reply.is_success and reply.json()["data"]["result"] for reply in replies)

            try:
                wait_until(answered, "data for every query")
            finally:
                prometheus.terminate()
    run(program("promtool"), "check", "config", tmp_path / "prometheus.yaml")
    run(program("promtool"), "check", "config", "--syntax-only", DOCKER / "prometheus.yaml")
