"""The CPU image, built by Docker or Podman and run through docker/compose.yaml.

IMAGE_BUILD_FLAGS adds flags to the build, such as --build-arg TORCH_CPU_INDEX=... for a mirror.
"""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.deploy.files import DOCKER, ROOT, program, run
from tests.deploy.installed import check_serving
from tests.e2e.live import MODEL, PATIENCE, LiveServer, clean_environment, wait_until

pytestmark = pytest.mark.image

IMAGE, GIB = "localhost/octavo-test:cpu", 2**30


def works(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


class Engine:
    """With the image built, and a Compose project of its own that is removed afterwards."""

    def __init__(self, stack):
        self.name = next((name for name in ("docker", "podman") if works(name, "info")), None)
        assert self.name, "This test needs Docker with its engine running, or Podman."
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.env, self.override = clean_environment(), folder / "override.json"
        flags = shlex.split(os.environ.get("IMAGE_BUILD_FLAGS", ""))
        if self.name == "podman":
            flags += ["--format", "docker"]  # its own format has no health check
            self.env["DOCKER_HOST"] = address = f"unix://{folder}/socket"
            service = stack.enter_context(subprocess.Popen(["podman", "system", "service", "--time", "0", address]))
            stack.callback(service.terminate)
            wait_until((folder / "socket").exists, "Podman's socket")
        run(self.name, "build", "--file", DOCKER / "Dockerfile", "--target", "cpu", "--tag", IMAGE, *flags, ROOT)
        self._compose = ["docker", "compose"] if works("docker", "compose", "version") else [program("docker-compose")]
        self._compose += ["--project-name", f"octavo-test-{uuid.uuid4().hex[:8]}", "--env-file", os.devnull]
        self._compose += ["--file", DOCKER / "compose.yaml", "--file", self.override]
        stack.callback(self.compose, "down", "--volumes")

    def compose(self, *words):
        return run(*self._compose, *words, env=self.env)


class Container(LiveServer):
    def __init__(self, engine, memory):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        engine.env |= {"OCTAVO_MODEL": MODEL, "OCTAVO_PORT": str(port), "OCTAVO_LOG_FORMAT": "json"}
        downloads = [name for name in os.environ if name.startswith("HF_HUB_") and name != "HF_HUB_CACHE"]
        service = {"image": IMAGE, "mem_limit": memory, "cpus": 1, "restart": "no", "environment": downloads}
        engine.override.write_text(json.dumps({"services": {"octavo": service}}))
        engine.compose("up", "--detach", "--no-build", "--force-recreate", "octavo")
        self._engine, self._id = engine.name, engine.compose("ps", "--all", "--quiet", "octavo").strip()
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)
        wait_until(lambda: self.events("ready") or not self.state()["Running"], "the server")
        assert self.events("ready"), "".join(self.lines)

    def events(self, name=None):
        self.lines = subprocess.run(
            [self._engine, "logs", self._id], capture_output=True, text=True
        ).stderr.splitlines()
        return super().events(name)

    def state(self):
        return json.loads(run(self._engine, "inspect", "--format", "{{json .State}}", self._id))

    def healthy(self):
        if self._engine == "podman":  # which leaves the schedule to systemd
            works("podman", "healthcheck", "run", self._id)
        return self.state()["Health"]["Status"] == "healthy"

    def user(self):
        return run(self._engine, "exec", self._id, "id", "-u").strip()


@pytest.fixture(scope="module")
def engine():
    with contextlib.ExitStack() as stack:
        yield Engine(stack)


def test_it_downloads_serves_within_its_limits_turns_healthy_and_finishes_its_requests_at_a_stop(engine):
    server = Container(engine, 2 * GIB)
    check_serving(server, "cpu")
    wait_until(server.healthy, "the health check")
    assert server.events("model_download") and server.user() == "10001"
    assert server.events("backend_ready")[0]["threads"] == 1 and not server.events("slower_path")
    assert GIB < server.http.get("/v1/overview").json()["memory"]["available_bytes"] < 2 * GIB
    assert server.stats()["blocks"] and not server.events("kv_budget_zero_blocks")

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, "/v1/completions", prompt="One", max_tokens=200, ignore_eos=True)
        wait_until(lambda: server.stats()["running"], "the request to run")
        engine.compose("stop", "octavo")
        assert reply.result()["usage"]["completion_tokens"] == 200
    assert server.state()["ExitCode"] == 0 and server.events("draining") and server.events()[-1]["event"] == "stopped"


def test_with_too_little_memory_it_warns_of_zero_blocks_once_and_still_serves(engine):
    server = Container(engine, GIB)
    check_serving(server, "cpu")
    [warning] = server.events("kv_budget_zero_blocks")
    assert warning["directive"] == "auto" and warning["available_bytes"] < GIB and "more memory" in warning["message"]
    assert not server.state()["OOMKilled"]
