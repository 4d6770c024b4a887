"""Each limit on a real server whose front end may not grow by more than a set amount."""

import contextlib
import http.client
import json
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from server.startup.hub import fetch_model
from server.startup.tokenizer_files import load_tokenizer
from tests.e2e.live import MODEL, PATIENCE, LiveServer, wait_until
from tests.engine.harness import random_model

MIB = 2**20
ROOM = 700 * MIB
CONTEXT = 2**18  # so long that a full body's length alone does not show that it cannot fit


def status_bytes(server, name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    tokenizer = load_tokenizer(fetch_model(MODEL, weights=True))
    tokenizer.pretrained.save_pretrained(folder)
    random_model(folder, vocab_size=tokenizer.size, max_position_embeddings=CONTEXT, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def capped(model):
    with LiveServer(model, ["--threads", 1]) as server:
        cap = status_bytes(server, "VmData") + ROOM
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server
        server.post("/v1/completions", prompt="Still here", max_tokens=1)


@pytest.fixture(scope="module")
def strict(model):
    flags = ["--threads", 1, "--slow-client-timeout", 1, "--max-num-seqs", 1, "--max-waiting-requests", 2]
    with LiveServer(model, flags) as server:
        yield server


def begin(server, header, data=b""):
    client = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n%b\r\n\r\n%b" % (header.encode(), data))
    return client


def answer(client):
    with client, contextlib.closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status, json.load(response).get("error", {}).get("message")


def padded(size):
    return b'{"prompt": "a", "max_tokens": 1}'.ljust(size)


def test_a_body_of_16_mib_passes_and_one_byte_more_is_refused_declared_or_chunked(capped):
    assert capped.http.post("/v1/completions", content=padded(16 * MIB)).status_code == 200
    status, message = answer(begin(capped, f"Content-Length: {16 * MIB + 1}"))  # before any of it is sent
    assert (status, "max-body-bytes" in message) == (413, True)
    unfinished = b"%x\r\n%b\r\n" % (16 * MIB + 1, padded(16 * MIB + 1))
    assert answer(begin(capped, "Transfer-Encoding: chunked", unfinished))[0] == 413


def test_a_gigabyte_of_bodies_at_once_is_shed_while_small_requests_go_on(capped):
    body = padded(16 * MIB)
    clients = [begin(capped, f"Content-Length: {len(body)}", body[:-1]) for _ in range(64)]
    capped.post("/v1/completions", prompt="a", max_tokens=1)
    for client in clients:
        client.sendall(body[-1:])
    statuses = [answer(client)[0] for client in clients]
    assert set(statuses) == {200, 429}
    assert capped.http.post("/v1/completions", content=body).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", lambda: b"[" * (16 * MIB), "max-json-depth"),
        ("/v1/completions", lambda: b'{"prompt": [%b300]}' % (b"300," * (4 * MIB - 9)), "values"),
        ("/v1/completions", lambda: json.dumps({"prompt": ["a"] * 129, "n": 2}), "max-choices"),
        ("/v1/completions", lambda: json.dumps({"prompt": "a", "n": 10**12}), "'n'"),
        ("/v1/completions", lambda: json.dumps({"prompt": "1 " * 7 * MIB}), "at least"),
        ("/tokenize", lambda: json.dumps({"prompt": "1 " * 7 * MIB}), "at least"),
        ("/tokenize", lambda: json.dumps({"messages": [{"role": "assistant", "content": "1 " * 7 * MIB}]}), "at least"),
    ],
    ids=["depth", "values", "choices", "n", "prompt", "tokenize", "conversation"],
)
def test_requests_past_a_limit_are_refused_with_the_cause(capped, path, body, cause):
    with ThreadPoolExecutor(2) as pool:
        for response in pool.map(lambda data: capped.http.post(path, content=data), [body()] * 2):
            assert response.status_code == 400
            assert cause in response.json()["error"]["message"]


def test_a_compressed_body_is_refused_as_such(capped):
    response = capped.http.post("/v1/completions", content=b"\x1f\x8b", headers={"content-encoding": "gzip"})
    assert (response.status_code, "gzip" in response.text) == (415, True)


def test_a_body_that_never_finishes_gets_408(strict):
    status, message = answer(begin(strict, "Content-Length: 100", b'{"prompt"'))
    assert (status, "slow-client-timeout" in message) == (408, True)


def test_a_full_queue_answers_429_with_retry_after_until_it_has_room(strict):
    def probe():
        return strict.http.post("/v1/completions", json={"prompt": ""})  # never queued: 400 where there is room

    def refused():
        sockets.enter_context(strict.open_completion(prompt="a", max_tokens=CONTEXT, ignore_eos=True))
        return (response := probe()).status_code == 429 and [response]

    with contextlib.ExitStack() as sockets:
        [response] = wait_until(refused, "a full queue")
    assert int(response.headers["retry-after"]) > 0
    assert "max-waiting-requests" in response.text
    wait_until(lambda: probe().status_code == 400, "room in the queue")
