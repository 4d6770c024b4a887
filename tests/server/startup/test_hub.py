"""Fetching, against a small stand-in for the hub on loopback."""

import json
import socket
import subprocess
import sys

import pytest

from config.errors import StartupError
from server.startup.hub import fetch_model
from tests.server.stand_in_hub import StandInHub

INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
NEEDED = {"config.json": "{}", "tokenizer.json": "{ }", "model.safetensors.index.json": INDEX}
NEEDED |= {"model-1.safetensors": "one", "model-2.safetensors": "two"}
FILES = NEEDED | dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], "unneeded")

# The hub's client reads its variables once, on import.
FETCH = """
import sys
from config.errors import StartupError
from server.startup.hub import fetch_model
for name in sys.argv[1:]:
    try:
        print("=>", fetch_model(name, weights=True))
    except StartupError as error:
        print("=>", error)
"""


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path) as running:
        for name in ("model", "gated"):
            running.publish(f"acme/{name}", FILES)
        running.publish("acme/pickled", {"config.json": "{}", "pytorch_model.bin": "unneeded"})
        yield running


def fetch(env, *names):
    done = subprocess.run([sys.executable, "-c", FETCH, *names], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return [line[3:] for line in done.stdout.splitlines() if line.startswith("=> ")], done.stdout


def test_a_download_shows_progress_takes_only_what_is_needed_and_is_not_repeated(hub, tmp_path):
    [folder], progress = fetch(hub.env, "acme/model")
    assert {path.name: path.read_text() for path in (tmp_path / folder).iterdir()} == NEEDED
    assert "download_progress" in progress
    hub.asked.clear()
    assert fetch(hub.env, "acme/model")[0] == [folder]
    assert hub.asked == []


def test_a_model_that_the_hub_cannot_give_gets_a_line_that_says_why(hub):
    (missing, gated, pickled), _ = fetch(hub.env, "acme/missing", "acme/gated", "acme/pickled")
    assert "No folder or Hugging Face model is named acme/missing" in missing
    assert "acme/gated is gated" in gated
    assert "only safetensors" in pickled


def test_no_network_gets_a_line_that_says_so(hub):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        [line], _ = fetch(hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}, "acme/model")
    assert "cannot be reached" in line


def test_a_local_folder_is_told_what_it_lacks(tmp_path):
    for name, content, lack in [
        ("config.json", "{}", "no config.json"),
        ("model.safetensors.index.json", INDEX, "no model.safetensors"),
        ("model-1.safetensors", "", "lacks model-1"),
        ("model-2.safetensors", "", "lacks model-2"),
    ]:
        with pytest.raises(StartupError, match=lack):
            fetch_model(str(tmp_path), weights=True)
        (tmp_path / name).write_text(content)
    assert fetch_model(str(tmp_path), weights=True) == tmp_path.resolve()


@pytest.mark.parametrize(("name", "cause"), [("./nowhere", "does not exist"), ("not a name", "neither a folder")])
def test_a_name_that_cannot_be_on_the_hub_is_refused_without_asking_it(name, cause):
    with pytest.raises(StartupError, match=cause):
        fetch_model(name, weights=True)


@pytest.mark.parametrize(
    ("index", "cause"), [("{", "Expecting"), ("{}", "weight_map"), ('{"weight_map": {"a": 1}}', "Expected `str`")]
)
def test_a_damaged_index_is_refused_with_the_cause(tmp_path, index, cause):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(StartupError, match=f"is not a valid safetensors index: .*{cause}"):
        fetch_model(str(tmp_path), weights=True)
