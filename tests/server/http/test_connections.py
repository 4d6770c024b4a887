"""Clients that stall, and the end of a drain, against the real HTTP server."""

import contextlib
import json
import socket

import pytest
from structlog.testing import capture_logs

from tests.e2e.live import PATIENCE, wait_until
from tests.server.scripted import ScriptedServer

TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def impatient(byte_level):
    with ScriptedServer(byte_level, slow_client_timeout=0.5) as server:
        yield server


def connect(server):
    client = socket.socket()
    client.settimeout(PATIENCE)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    return client


def read_to_end(client):
    data = b""
    with contextlib.suppress(ConnectionError):
        while more := client.recv(1 << 16):
            data += more
    return data


@pytest.mark.parametrize(("sent", "replies"), [(b"", 0), (b"GET /health HTTP/1.1\r\nHo", 0), (b"GET /hea", 1)])
def test_a_client_that_never_finishes_its_headers_is_dropped(impatient, sent, replies):
    with connect(impatient) as client:
        if replies:
            client.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            assert client.recv(1 << 16).startswith(b"HTTP/1.1 200")
        client.sendall(sent)
        assert b"HTTP" not in read_to_end(client)


def test_endless_headers_are_cut_off(byte_level):
    with ScriptedServer(byte_level) as server, connect(server) as client, pytest.raises(ConnectionError):
        client.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * (32 << 20))


def test_a_client_that_leaves_its_reply_unread_is_dropped(impatient):
    impatient.will_say(" word" * 5000)
    data = json.dumps({"prompt": [5], "stream": True}).encode()
    with capture_logs() as events, connect(impatient) as client:
        client.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
        wait_until(lambda: any("unread" in event.get("message", "") for event in events), "the client to be dropped")
        assert b"[DONE]" not in read_to_end(client)


@pytest.mark.parametrize(("timeout", "signals"), [(0.2, 1), (10 * PATIENCE, 2)])
def test_the_deadline_or_a_second_signal_ends_a_drain_with_an_error_event(byte_level, timeout, signals):
    with ScriptedServer(byte_level, shutdown_timeout=timeout) as server:
        server.will_say(" one", finish="never")
        with server.http.stream("POST", TEXT, json={"prompt": [5], "stream": True}) as running:
            lines = running.iter_lines()
            assert " one" in next(lines)
            for _ in range(signals):
                server.signal()
            assert "shutting down" in [line for line in lines if line.startswith("data: {")][-1]
