"""Fetching, against a small stand-in for the hub on loopback."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from config.errors import StartupError
from server.hub import fetch_model
from tests.e2e.live import clean_environment

COMMIT = "1" * 40
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
NEEDED = {"config.json": "{}", "tokenizer.json": "{ }", "model.safetensors.index.json": INDEX}
NEEDED |= {"model-1.safetensors": "one", "model-2.safetensors": "two"}
FILES = NEEDED | dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], "unneeded")

# The hub's client reads its variables once, on import.
FETCH = """
import sys
from config.errors import StartupError
from server.hub import fetch_model
for name in sys.argv[1:]:
    try:
        print("=>", fetch_model(name, weights=True))
    except StartupError as error:
        print("=>", error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path = self.path.partition("?")[0]
        if "/missing" in path:
            self.answer(404, "{}", {"X-Error-Code": "RepoNotFound"})
        elif "/gated/resolve/" in path:
            self.answer(401, "{}", {"X-Error-Code": "GatedRepo"})
        elif "/pickled/resolve/" in path and path.endswith(".safetensors"):
            self.answer(404, "{}", {"X-Error-Code": "EntryNotFound"})
        elif "/resolve/" in path:
            content = FILES[path.split("/", 5)[5]]
            self.answer(200, content, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content.encode()).hexdigest()})
        elif "/tree/" in path:
            names = ["config.json", "pytorch_model.bin"] if "/pickled" in path else FILES
            listed = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": COMMIT} for name in names]
            self.answer(200, json.dumps(listed), {})
        else:
            self.answer(200, json.dumps({"id": "acme/model", "sha": COMMIT}), {})

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(port, home, *names):
    env = {name: value for name, value in clean_environment().items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "no_proxy": "127.0.0.1"}
    done = subprocess.run([sys.executable, "-c", FETCH, *names], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return [line[3:] for line in done.stdout.splitlines() if line.startswith("=> ")], done.stdout


def test_a_download_shows_progress_takes_only_what_is_needed_and_is_not_repeated(hub, tmp_path):
    [folder], progress = fetch(hub.server_port, tmp_path, "acme/model")
    assert {path.name: path.read_text() for path in (tmp_path / folder).iterdir()} == NEEDED
    assert "download_progress" in progress
    hub.asked.clear()
    assert fetch(hub.server_port, tmp_path, "acme/model")[0] == [folder]
    assert hub.asked == []


def test_a_model_that_the_hub_cannot_give_gets_a_line_that_says_why(hub, tmp_path):
    (missing, gated, pickled), _ = fetch(hub.server_port, tmp_path, "acme/missing", "acme/gated", "acme/pickled")
    assert "No folder or Hugging Face model is named acme/missing" in missing
    assert "acme/gated is gated" in gated
    assert "only safetensors" in pickled


def test_no_network_gets_a_line_that_says_so(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        [line], _ = fetch(deaf.getsockname()[1], tmp_path, "acme/model")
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
