"""The Dockerfile's own commands for the CPU target, which build the wheel and install it with all its dependencies."""

import os
import platform
import shutil
import signal
import socket
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.deploy.dockerfile import UNPRIVILEGED, Builder
from tests.deploy.files import run
from tests.deploy.installed import CommandServer, check_serving
from tests.e2e.live import MODEL, is_running

pytestmark = pytest.mark.deploy

INSTRUCTION_SETS = {
    "x86_64": ["avx2", "avxvnni", "avx512", "avx512vnni", "avx512bf16"],
    "aarch64": ["neon", "neondot", "neoni8mm"],
}


@pytest.fixture(scope="module")
def image():
    # The system's Python and /tmp, since another user may be unable to reach this one's.
    python = shutil.which("python3.11", path="/usr/local/bin:/usr/bin")
    assert python, "This test needs a system-wide python3.11, as in the image, with venv and its headers."
    with tempfile.TemporaryDirectory() as folder:
        root, links = Path(folder), os.environ.get("PIP_FIND_LINKS", "")
        at_hand = links and any(Path(links).glob("torch-*+cpu-*.whl"))
        builder = Builder(root, python, {"TORCH_CPU_INDEX": (root / "no-index").as_uri()} if at_hand else {})
        stage = builder.build("cpu")
        stage.wheel = shutil.copy(next(root.glob("build/wheel/*.whl")), root)
        builder.drop_build_stages()
        stage.env["PATH"] = stage.env["PATH"].split(":")[0]  # no compiler
        stage.start = [*UNPRIVILEGED, *stage.commands["ENTRYPOINT"], *stage.commands["CMD"]]
        yield stage


def health_check(image, env):
    return subprocess.run([*UNPRIVILEGED, *image.commands["HEALTHCHECK"]], env=env, cwd=image.folder).returncode


def test_the_wheel_holds_every_instruction_set_and_only_the_four_packages(image, tmp_path):
    with zipfile.ZipFile(image.wheel) as wheel:
        names = wheel.namelist()
        [library] = [name for name in names if name.endswith(".so")]
        library = Path(wheel.extract(library, tmp_path))
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {
        "cache",
        "config",
        "engine",
        "server",
    }
    assert not [name for name in names if name.endswith((".h", ".cpp", ".pyc"))]
    for name in ["portable", *INSTRUCTION_SETS[platform.machine()]]:
        assert f"{name}\0".encode() in library.read_bytes()
    code = run("objdump", "--disassemble", library)
    for instruction in ("vdpbf16ps", "vpdpbusd") if platform.machine() == "x86_64" else ("sdot",):
        assert instruction in code


def test_it_downloads_serves_turns_healthy_stops_cleanly_and_starts_again_without_a_network(image):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    assert image.env["OCTAVO_HOST"] == "0.0.0.0"  # which a test has no business opening
    env = image.env | {"OCTAVO_MODEL": MODEL, "OCTAVO_HOST": "127.0.0.1", "OCTAVO_PORT": str(port)}
    assert health_check(image, env) == 1
    with CommandServer(image.start, env, image.folder) as server:
        assert Path(f"/proc/{server.worker_pid}").stat().st_uid != 0
        assert server.events("model_download") and any(Path(env["HF_HOME"]).rglob("model.safetensors"))
        check_serving(server, "cpu")
        assert health_check(image, env) == 0
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0 and not is_running(server.worker_pid)

    # A new network namespace has no interface that is up.
    isolated = [shutil.which("unshare"), "--net", *["--map-root-user"] * (not UNPRIVILEGED), *image.start]
    with CommandServer(isolated, env | {"OCTAVO_HOST": "0.0.0.0"}, image.folder) as server:
        assert not server.events("model_download")
