"""A real `octavo serve` process for tests to talk to."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import cached_property
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
OCTAVO = [sys.executable, "-P", "-m", "server"]
PATIENCE = 300  # seconds; reached only when something hangs, or by a first download


def clean_environment(extra=None):
    """This process's environment without the developer's own Octavo settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith("OCTAVO_")} | (extra or {})


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class LiveServer:
    """`with LiveServer(model, flags=[...], env={...}) as server` gives a server that is ready, on a free port."""

    def __init__(self, model=MODEL, flags=(), env=None, cwd=None):
        self.model = model and str(model)  # None with --models
        self.lines = []  # all that both processes have written
        self._command = [
            *OCTAVO,
            "serve",
            *filter(None, [self.model]),
            "--port",
            "0",
            "--log-format",
            "json",
            *map(str, flags),
        ]
        self._env = clean_environment(env)
        self._cwd = cwd or Path(__file__).parent  # away from any .env of the developer's
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        self.process = subprocess.Popen(
            self._command, env=self._env, cwd=self._cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self._cleanup.callback(self._stop)
        try:
            ready = self.wait_for("ready")
        except BaseException:
            self._cleanup.close()
            raise
        self.url, self.port, self.worker_pid = ready["url"], ready["port"], ready.get("worker_pid")
        self.http = self._cleanup.enter_context(httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False))
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @cached_property
    def openai(self):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=http)
        return self._cleanup.enter_context(client)

    @cached_property
    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False)
        client = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, http_client=http)
        return self._cleanup.enter_context(client)

    def events(self, name=None):
        """The log so far as dicts: all of it, or the events of one name."""
        events = [json.loads(line) for line in list(self.lines) if line.startswith("{")]
        return [event for event in events if name in (None, event.get("event"))]

    def wait_for(self, name):
        """The first log event of this name, once it has come."""
        wait_until(lambda: self.events(name) or not self._reader.is_alive(), f"the {name} event")
        assert self.events(name), f"the server ended without logging {name}:\n{''.join(self.lines)}"
        return self.events(name)[0]

    def stats(self):
        return self.http.get("/v1/cache/stats").json()

    def post(self, path, **body):
        """The JSON reply to a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, **body):
        """The chunks of a streamed request that must succeed."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        *chunks, last = [event[6:] for event in response.text.split("\n\n") if event.startswith("data: ")]
        assert last == "[DONE]"
        return [json.loads(chunk) for chunk in chunks]

    def open_completion(self, **body):
        """Sends a completion request on a socket that the caller can drop."""
        data = json.dumps(body).encode()
        client = socket.create_connection(("127.0.0.1", self.port))
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
        return client

    def _read(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.lines.append(line)

    def _stop(self):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        self._reader.join(30)


def samples(server):
    response = server.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain")
    return [sample for family in text_string_to_metric_families(response.text) for sample in family.samples]


def scrape(server):
    """Each metric's value, summed over all its labels but the reason for finishing."""
    values = Counter()
    for sample in samples(server):
        values[sample.name + sample.labels.get("finished_reason", "")] += sample.value
    return values
