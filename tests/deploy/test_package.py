"""The source distribution and a git URL. test_image.py builds and serves the wheel."""

import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from tests.deploy.files import checkout_files, copy_files, run
from tests.deploy.installed import CommandServer, check_serving, make_venv
from tests.e2e.live import MODEL, clean_environment

pytestmark = pytest.mark.deploy

JUNK = [".env", "docker/.env", "keys.txt", "my-model/model.safetensors", ".venv/bin/python", "build/x/CMakeCache.txt"]
JUNK += ["server/__pycache__/cli.pyc", "engine/kernels/_native.so", "tests/.hypothesis/examples/1"]


@pytest.fixture
def serve(tmp_path):
    """Starts an installed command in a folder that holds somebody's own modules."""
    folder = tmp_path / "cwd"
    folder.mkdir()
    for name in ("config", "server", "engine", "cache"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    return lambda *command: CommandServer([*command, "serve", MODEL, "--port", 0], clean_environment(), folder)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source, out = copy_files(checkout_files(), tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("dist")
    for name in JUNK:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    run(sys.executable, "-c", f"from scikit_build_core.build import build_sdist; build_sdist('{out}')", cwd=source)
    [path] = out.iterdir()
    return path


def test_the_source_distribution_holds_the_project_and_no_junk(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert not names & set(JUNK)
    assert {name for name in checkout_files() if name.startswith(("engine/", "server/", "docker/"))} <= names


def test_the_source_distribution_installs_and_serves(sdist, serve, tmp_path):
    bin = make_venv(tmp_path / "venv")
    run(bin / "pip", "install", "--no-deps", "--cache-dir", tmp_path / "pip", sdist)
    with serve(bin / "octavo") as server:
        check_serving(server, "cpu")


def test_a_git_url_installs_without_a_compiler_and_the_servers_advice_then_brings_the_kernels(serve, tmp_path):
    source, bin = copy_files(checkout_files(), tmp_path / "source"), make_venv(tmp_path / "venv")
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        run(*git, *words)
    url = f"git+file://{source}@{run(*git, 'rev-parse', 'HEAD').strip()}"  # pip caches what it builds from a commit
    (bare := tmp_path / "bare").mkdir()
    for name in ("git", "sh", "uname"):
        (bare / name).symlink_to(shutil.which(name))
    env = clean_environment({"PIP_CACHE_DIR": str(tmp_path / "pip")})
    run(bin / "pip", "install", "--no-deps", url, env=env | {"PATH": str(bare), "CXX": ""})
    assert list(Path(env["PIP_CACHE_DIR"]).rglob("octavo-*.whl"))
    with serve(bin / "octavo") as server:
        check_serving(server, "reference")
        [warning] = server.events("slower_path")
    assert "slow reference" in warning["message"] and "Install a C++ compiler" in warning["message"]

    run(bin / "pip", "install", *re.findall(r"--[a-z-]+", warning["message"]), url, env=env)
    shutil.rmtree(source)
    with serve(bin / "octavo") as server:
        check_serving(server, "cpu")
        assert not server.events("slower_path")
