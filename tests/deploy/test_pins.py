"""The pins resolve from the public index alone. uv reads none of pip's configuration, and can play any Python."""

import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.utils import canonicalize_name

from tests.deploy.files import ROOT

pytestmark = pytest.mark.pins

PYTHONS = re.findall(r"(?m)^(?:OLDEST|NEWEST)_PYTHON := (\S+)", (ROOT / "Makefile").read_text())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SERVING = [*PROJECT["project"]["dependencies"], *PROJECT["build-system"]["requires"], "cmake", "ninja"]
EXTRAS = [each for extra in PROJECT["project"]["optional-dependencies"].values() for each in extra]
PINS = (ROOT / "constraints.txt").read_text()


def versions(text):
    return {canonicalize_name(name): version for name, version in re.findall(r"(?m)^([\w.-]+)==(\S+)", text)}


def resolve(folder, pins, wanted, python, processor="x86_64"):
    (folder / "pins.txt").write_text(pins)
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--constraint", folder / "pins.txt"]
    command += ["--no-config", "--system-certs", "--only-binary", ":all:", "--no-header", "--no-annotate"]
    command += ["--python-version", python, "--python-platform", f"{processor}-manylinux_2_31"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    return subprocess.run(command, input="\n".join(wanted), env=env, capture_output=True, text=True)


@pytest.mark.parametrize("python", PYTHONS)
def test_the_pins_are_just_what_serving_and_the_tests_install(tmp_path, python):
    done = resolve(tmp_path, PINS, SERVING + EXTRAS, python)
    assert done.returncode == 0, done.stderr
    assert versions(done.stdout) == versions(PINS)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_serving_needs_only_pinned_wheels_and_none_of_the_tests_tools(tmp_path, python, processor):
    done = resolve(tmp_path, PINS, SERVING, python, processor)
    assert done.returncode == 0, done.stderr
    assert versions(done.stdout).items() <= versions(PINS).items()
    assert not versions(done.stdout).keys() & {"playwright", "mypy", "sentence-transformers", "ray", "pytest"}


def test_a_triton_that_the_public_torch_does_not_take_is_noticed(tmp_path):
    done = resolve(tmp_path, re.sub(r"(?m)^triton==.*", "triton==3.6.0", PINS), SERVING, PYTHONS[0])
    assert done.returncode and "triton" in done.stderr
