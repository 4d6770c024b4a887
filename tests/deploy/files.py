"""The deployment files, and the programs that read them."""

import json
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.e2e.live import clean_environment

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
COMPOSE = yaml.safe_load((DOCKER / "compose.yaml").read_text())
DASHBOARD = json.loads((DOCKER / "grafana/dashboard.json").read_text())
QUERIES = [
    target["expr"].replace("$__rate_interval", "1m") for panel in DASHBOARD["panels"] for target in panel["targets"]
]
_SOURCES = {
    "docker-compose": "conda-forge, or link it to Docker's compose plugin",
    "hadolint": "its project's releases",
    "prometheus": "Debian's prometheus package",
    "promtool": "Debian's prometheus package",
}


def run(*command, env=None, **options):
    """The output of a command that must succeed."""
    env = clean_environment() if env is None else env
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def program(name):
    path = shutil.which(name)
    assert path, f"This test needs {name} on PATH. Get it from {_SOURCES[name]}."
    return path


def checkout_files():
    """The files of the work tree that git does not ignore."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    return [name for name in names if (ROOT / name).is_file()]


def copy_files(names, folder):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder
