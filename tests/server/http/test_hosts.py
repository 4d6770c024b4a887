"""The names that a server answers to, which keep a web page from pointing its own at the server."""

import socket

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from config.settings import Settings
from server.http import hosts
from tests.server.scripted import ScriptedServer


@pytest.fixture(scope="module")
def server(byte_level):
    with ScriptedServer(byte_level, allowed_hosts="LLM.example.com:8443,*.corp.example,bücher.example") as server:
        yield server


def status(server, host):
    return server.http.get("/v1/models", headers={"host": host}).status_code


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1:8000", "10.1.2.3", "[::1]:8000", "[::ffff:10.0.0.1]", "localhost", "LOCALHOST.:1", "a.localhost"),
        *("octavo:8000", "octavo_gpu", "host.docker.internal:8000", "box.local"),
        *("octavo.default.svc", "octavo.default.svc.cluster.local.:8000"),
        *("llm.example.com", "llm.example.com:443", "a.b.corp.example", "xn--bcher-kva.example"),
    ],
)
def test_a_name_that_no_stranger_can_own_or_that_is_listed_is_answered(server, host):
    assert status(server, host) == 200


@pytest.mark.parametrize(
    "host",
    [
        *("rebound.example:8000", "rebound.example.", "localhost.rebound.example", "127.0.0.1.rebound.example"),
        *("a.local.example", "a.notlocal", "x.llm.example.com", "notcorp.example", "[a.example"),
    ],
)
def test_any_other_name_is_refused(server, host):
    assert status(server, host) == 403


def test_the_machines_own_full_name_is_answered(server, monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "Box.lab.example")
    hosts._machine_names.cache_clear()
    try:
        assert [status(server, host) for host in ("box.lab.example:8000", "other.lab.example")] == [200, 403]
    finally:
        hosts._machine_names.cache_clear()


def test_a_page_that_looks_like_our_own_origin_starts_no_work_and_the_refusal_says_what_to_set(server):
    headers = {"host": "rebound.example", "origin": "http://rebound.example", "sec-fetch-site": "same-origin"}
    error = server.http.post("/v1/completions", json={"prompt": "hi"}, headers=headers).json()["error"]
    assert error["code"] == "host_not_allowed" and "--allowed-hosts" in error["message"]
    assert not server.prompts


def test_a_websocket_meets_the_same_check(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        with pytest.raises(InvalidStatus) as caught:
            connect("ws://rebound.example/v1/responses", sock=connection, proxy=None)
        assert caught.value.response.status_code == 403


@pytest.mark.parametrize("settings", [{"api_key": "secret"}, {"allowed_hosts": "*"}])
def test_a_key_or_a_star_lets_every_name_in(byte_level, settings):
    with ScriptedServer(byte_level, **settings) as server:
        assert server.http.get("/v1/models", headers={"host": "a.example", "x-api-key": "secret"}).status_code == 200


def test_a_url_is_no_name():
    with pytest.raises(ValueError, match="not a host's name"):
        Settings(allowed_hosts="https://llm.example.com")
