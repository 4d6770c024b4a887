import argparse
import json
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uvloop

from server.commands.bench.command import add_bench_flags, chosen_workloads, run_bench
from server.commands.client import Endpoint
from tests.e2e.live import OCTAVO, PATIENCE
from tests.server.commands.bench.events import event, text


def parse(*flags):
    parser = argparse.ArgumentParser()
    add_bench_flags(parser)
    return parser.parse_args(map(str, flags))


class Foreign(BaseHTTPRequestHandler):
    """Another maker's server. Requests for three tokens are the test's own, and meet its `hook`."""

    def do_GET(self):
        allowed = self.headers["authorization"] == "Bearer secret"
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "theirs"}]}' if allowed else b'{"error": {"message": "No\\n\\u001bkey"}}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        if body["max_tokens"] != 3 or self.server.hook(self) != "answered":
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text("words", "length") + event(usage={"completion_tokens": body["max_tokens"]}))

    def log_message(self, *_):
        pass


@pytest.fixture
def foreign():
    with ThreadingHTTPServer(("127.0.0.1", 0), Foreign, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.bodies, server.hook = [], lambda handler: None
        server.flags = ["--url", f"127.0.0.1:{server.server_port}/v1/", "--api-key", "secret", "--output-tokens", 3]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_real_server_is_measured(server, capsys):
    flags = ["--clients", 2, "--requests", 3, "--prompt-tokens", "4-9", "--output-tokens", 5, "--temperature", 1]
    assert run_bench(parse("--url", server.url, "--json", "--seed", 1, *flags)) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    figures = report["workloads"]["custom"]
    assert (report["model"], figures["requests"], figures["tokens"]) == (server.model, 3, 15)
    assert 0 < figures["first_token_ms"]["median"] <= figures["first_token_ms"]["p99"]
    assert printed.err == "custom: 3 requests\n"


def test_a_real_servers_refusal_is_passed_on(server, capsys):
    assert run_bench(parse("--url", server.url, "--model", "absent")) == 1
    assert "answered 404 to POST /v1/completions" in capsys.readouterr().err


def test_the_warm_up_and_the_shared_prefix_come_before_the_workload(foreign, capsys):
    assert run_bench(parse(*foreign.flags, "--requests", 2, "--shared-prefix", 20, "--prompt-tokens", 5)) == 0
    sent = [(body["model"], len(body["prompt"]), body["max_tokens"]) for body in foreign.bodies]
    assert sent == [("theirs", 32, 8)] * 4 + [("theirs", 21, 1)] + [("theirs", 25, 3)] * 2
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["workload", "custom"]


@pytest.mark.parametrize("pace", [("--rate", 500), ("--clients", 12)])
def test_a_rate_or_enough_clients_send_without_waiting_for_replies(foreign, pace):
    all_here = threading.Barrier(12, timeout=PATIENCE)
    foreign.hook = lambda handler: all_here.wait()
    assert run_bench(parse(*foreign.flags, "--requests", 12, *pace)) == 0


def test_a_client_waits_for_its_reply_and_gives_up_on_silence(foreign, capsys):
    foreign.hook = lambda handler: handler.rfile.read() or "answered"
    assert run_bench(parse(*foreign.flags, "--clients", 1, "--requests", 9, "--timeout", 1)) == 1
    assert "sent nothing for 1 s" in capsys.readouterr().err
    assert len(foreign.bodies) < 4 + 9


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nda", "before its reply was complete"), (b"hello", "in HTTP")],
)
def test_workloads_that_ended_before_a_failure_are_reported(foreign, capsys, answer, complaint):
    foreign.hook = lambda handler: handler.wfile.write(answer) and "answered"
    assert run_bench(parse("prefill", *foreign.flags, "--requests", 1, "--json")) == 1
    printed = capsys.readouterr()
    assert {name: each["tokens"] for name, each in json.loads(printed.out)["workloads"].items()} == {"prefill": 6144}
    assert complaint in printed.err


def test_a_redirect_is_not_followed_and_no_proxy_is_taken(foreign, capsys, monkeypatch):
    answer = b"HTTP/1.1 307 Temporary Redirect\r\nlocation: /elsewhere\r\n\r\n"
    targets = []
    foreign.hook = lambda handler: targets.append(handler.path) or (handler.wfile.write(answer) and "answered")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{foreign.server_port}")  # which would be asked for whole URLs
    assert run_bench(parse(*foreign.flags, "--requests", 1)) == 1
    assert "answered 307 to POST /v1/completions: Temporary Redirect" in capsys.readouterr().err
    assert targets == ["/v1/completions"]


def test_chunks_that_come_together_have_one_time(foreign):
    def answer(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n")
        time.sleep(1)
        handler.wfile.write(b"1\r\nc\r\n0\r\n\r\n")
        return "answered"

    foreign.hook = answer
    pieces = uvloop.run(Endpoint(foreign.flags[1]).request("POST", "/v1/completions", b'{"max_tokens": 3}'))
    a, b, c = (when for when, _ in pieces)
    assert a == b < c


def test_a_workload_may_follow_the_key(foreign):
    command = [*OCTAVO, "bench", *map(str, foreign.flags[:2]), "--api-key", "wrong", "solo"]
    assert "answered 401" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_servers_error_is_one_harmless_line(foreign, capsys):
    assert run_bench(parse(*foreign.flags, "--api-key", "wrong")) == 1
    assert capsys.readouterr().err.endswith("answered 401 to GET /v1/models: No key\n")


def test_a_closed_port_and_a_bad_address_are_named(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert run_bench(parse("--url", url)) == 1
    assert f"Cannot connect to {url}" in capsys.readouterr().err
    assert run_bench(parse("--url", "http://127.0.0.1:port")) == 1
    assert "is not an HTTP address" in capsys.readouterr().err


def test_custom_flags_leave_the_standard_workloads_alone():
    assert list(chosen_workloads(parse())) == ["solo", "batch", "sampled", "prefill", "agents"]
    chosen = chosen_workloads(parse("solo", "--clients", 40))
    assert {name: (w.clients, w.requests) for name, w in chosen.items()} == {"solo": (1, 3), "custom": (40, 80)}


@pytest.mark.parametrize("flags", ["fast", "--clients 0", "--rate nan", "--prompt-tokens 9-3", "--rate 1 --clients 1"])
def test_a_bad_flag_is_refused_by_name(flags, capsys):
    with pytest.raises(SystemExit):
        parse(*flags.split())
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]
