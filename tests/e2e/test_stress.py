"""Real servers beside one party that would stop the rest: a full log, idle connections, or expensive requests."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.e2e.live import OCTAVO, PATIENCE, LiveServer, clean_environment, wait_until
from tests.e2e.tiny_model import write_tiny_model

TEXT, SHORT = "/v1/completions", {"prompt": [5, 6], "max_tokens": 2}
ENDLESS = {"prompt": [5], "max_tokens": 190_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


def children(pid):
    return [
        int(word) for task in Path(f"/proc/{pid}/task").iterdir() for word in (task / "children").read_text().split()
    ]


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def slow_schema(name):
    """Takes many seconds to compile."""
    wide = [{"properties": {f"{name}{part}_{i}": {"type": "string"} for i in range(1000)}} for part in range(12)]
    return SHORT | {"structured_outputs": {"json": {"type": "object", "allOf": wide}}}


@contextlib.contextmanager
def broken_log(kind):
    if kind == "full disk":
        with open("/dev/full", "w") as full:
            yield full
        return
    reading, writing = os.pipe()
    with open(reading, "rb") as reader, open(writing, "wb", buffering=0) as writer:
        if kind == "closed pipe":
            reader.close()
        else:
            os.set_blocking(writing, False)
            while writer.write(b"x" * 4096):
                pass
            os.set_blocking(writing, True)
        yield writer


@pytest.mark.parametrize("kind", ["full disk", "closed pipe", "unread pipe"])
def test_a_log_that_takes_nothing_stops_neither_serving_nor_supervision_nor_a_clean_exit(model, kind):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*OCTAVO, "serve", model, "--port", str(port), "--threads", "1"]
    with (
        broken_log(kind) as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as http,
        subprocess.Popen(command, env=clean_environment(), cwd=model, stderr=log) as server,
    ):

        def healthy():
            assert server.poll() is None
            with contextlib.suppress(httpx.ConnectError):
                return http.get("/health").is_success

        try:
            wait_until(healthy, "the server")
            expected = http.post(TEXT, json=SHORT).json()["choices"]
            [worker] = children(server.pid)
            os.kill(worker, signal.SIGKILL)
            assert http.post(TEXT, json=SHORT).json()["choices"] == expected
            metrics = dict(re.findall(r"(?m)^octavo:(\w+)_total\S* (\S+)", http.get("/metrics").text))
            assert metrics["worker_restarts"] == "1.0"
            assert (float(metrics["log_lines_dropped"]) > 5) == (kind != "unread pipe")  # there, they still wait
            server.terminate()
            assert server.wait(PATIENCE) == 0
        finally:
            server.kill()


class LimitedServer(LiveServer):
    def __init__(self, model, soft, hard):
        super().__init__(model, ["--threads", 1])
        self._command = ["sh", "-c", f'ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@"', "sh", *self._command]


@pytest.fixture
def many_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 4096), before[1]))
    with contextlib.ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("hard", [1024, 4096])
def test_idle_connections_take_neither_a_stream_nor_a_new_workers_descriptors(model, many_descriptors, hard):
    with LimitedServer(model, 1024, hard) as server, server.open_completion(**ENDLESS):
        wait_until(lambda: server.stats()["running"], "the long request")
        for sent in [b"", b"GET /hea", b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"] * 370:
            many_descriptors.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(sent)
        with httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False) as http:
            assert http.get("/health").is_success  # so all before it have been accepted
            assert (len(os.listdir(f"/proc/{server.process.pid}/fd")) > 1100) == (hard > 1024)
            os.kill(server.worker_pid, signal.SIGKILL)
            assert http.post(TEXT, json=SHORT | {"structured_outputs": {"regex": "a"}}).is_success
            wait_until(lambda: http.get("/v1/cache/stats").json()["running"] == 1, "the long request to go on")
        assert [event["limit"] for event in server.events("connections_full")] == [896] * (hard == 1024)
        many_descriptors.close()


def test_requests_that_fill_the_descriptors_get_429_and_probes_still_answer(model, many_descriptors):
    with LimitedServer(model, 128, 128) as server:
        for _ in range(60):
            many_descriptors.enter_context(server.open_completion(**ENDLESS))
        wait_until(lambda: server.stats()["running"] == 60, "the requests")
        refused = server.http.post(TEXT, json=SHORT)
        assert refused.status_code == 429 and "open files" in refused.text and server.http.get("/health").is_success
        many_descriptors.close()
        wait_until(lambda: server.http.post(TEXT, json=SHORT).is_success, "room")


def test_dear_requests_hold_little_memory_and_grammars_end_with_their_clients_or_the_drain(model):
    with LiveServer(model, ["--threads", 1, "--shutdown-timeout", 0]) as server:
        echo = {"prompt": list(range(1000, 1600)), "echo": True, "logprobs": 20, "max_tokens": 1, "temperature": 0}
        [alone], before = server.post(TEXT, **echo)["choices"], peak_bytes(server.process.pid)
        for stream in (False, True):
            body = server.http.post(TEXT, json=echo | {"n": 256, "stream": stream}).content
            assert body.count(b'"text_offset"') == 256 and len(body) > 80e6
            start = body.index(b'{"index":255,')
            assert json.JSONDecoder().raw_decode(body[start:].decode())[0] == alone | {"index": 255}
        assert peak_bytes(server.process.pid) - before < 40e6

        clients = [server.open_completion(**slow_schema(name)) for name in "abcdef"]
        [trials] = wait_until(lambda: set(children(server.process.pid)) - {server.worker_pid}, "the trial process")
        wait_until(lambda: children(trials), "a trial")
        for client in clients:
            client.close()
        wait_until(lambda: [e["status"] for e in server.events("request")].count(499) == 6, "the requests to end")
        server.post(TEXT, **SHORT, structured_outputs={"regex": "a"})
        assert children(trials) == []

        with server.open_completion(**slow_schema("g")) as waiting:
            wait_until(lambda: children(trials), "a trial")
            server.process.terminate()
            assert waiting.recv(1 << 16).startswith(b"HTTP/1.1 503")
        assert server.process.wait(PATIENCE) == 0
