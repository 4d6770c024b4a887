"""API keys, what each has to itself, and requests from browsers, over real sockets."""

import asyncio
import json
import re
import socket
from collections import Counter
from types import SimpleNamespace

import anthropic
import openai
import pytest
from structlog.testing import capture_logs

from config.settings import Settings
from server.api.app import App
from server.errors import ApiError
from server.http.keys import is_public, warn_if_open
from server.inference.queue_limit import QueueLimit
from server.inference.response_store import ENTRY_BYTES, ResponseStores, StoredResponse
from server.worker.link import WorkerLink
from tests.e2e.live import PATIENCE
from tests.server.scripted import ScriptedServer

ANN, BOB = {"authorization": "Bearer ann's"}, {"x-api-key": "bob's"}
FRIEND = "https://friend.example"
HI = [{"role": "user", "content": "hi"}]
GENERATING = {
    "/v1/completions": {"prompt": "hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": HI},
}


@pytest.fixture(scope="module")
def server(byte_level):
    with ScriptedServer(byte_level, api_key="ann's,bob's", allowed_origins=FRIEND, max_waiting_requests=4) as server:
        yield server


def generate(server, path, headers, **body):
    server.will_say("Hello")
    response = server.http.post(path, json=GENERATING[path] | body, headers=headers)
    assert response.status_code == 200, response.text
    return response


def raw(server, head):
    """The reply to a request as it is spelled here, which an HTTP client would tidy."""
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), PATIENCE) as connection:
        connection.sendall(f"{head}\r\nHost: here\r\n\r\n".encode())
        return connection.recv(1 << 16).decode()


def walk(routes):
    for route in routes:
        if included := getattr(route, "original_router", None):
            yield from walk(included.routes)
        elif hasattr(route, "methods"):  # a WebSocket's handshake has tests of its own
            yield from ((method, route.path) for method in route.methods)


def test_every_route_in_the_apps_table_is_closed_but_the_public_ones(server):
    table = list(walk(App(Settings(), models=None).routes))
    assert {("POST", "/v1/completions"), ("GET", "/openapi.json"), ("GET", "/metrics")} < set(table)
    answered = {
        path for method, path in table if server.http.request(method, re.sub("{.*}", "x", path)).status_code != 401
    }
    assert answered == {"/", "/static/{name}", "/health", "/health/live"}


@pytest.mark.parametrize(
    "path",
    [
        "/nowhere",
        "//v1/models",
        "/static/../v1/models",
        "/static/%2e%2e/v1/models",
        "/health/..",
        "/health%0A",
        "/healthy",
    ],
)
def test_an_unknown_or_oddly_spelled_path_is_closed(server, path):
    assert raw(server, f"GET {path} HTTP/1.1").startswith("HTTP/1.1 401")


def test_a_setting_opens_metrics_and_nothing_else():
    assert [is_public(path, Settings(public_metrics=True)) for path in ("/metrics", "/v1/usage")] == [True, False]


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        (ANN, "key-1"),
        (BOB, "key-2"),
        ({"authorization": "bearer  bob's"}, "key-2"),
        ({"authorization": "Bearer placeholder"} | BOB, "key-2"),
        ({"authorization": "Bearer ann"}, None),
        ({"authorization": "Bearer ann's,bob's"}, None),
        ({"authorization": "Basic ann's"}, None),
        ({"x-api-key": ""}, None),
        ({"x-api-key": b"\xff\xfe"}, None),
    ],
)
def test_only_a_whole_key_in_either_header_names_a_tenant(server, headers, name):
    response = server.http.get("/v1/usage", headers=headers)
    assert (response.status_code, response.json().get("key")) == (200 if name else 401, name)


def test_each_sdk_gets_its_own_authentication_error_and_passes_with_a_key(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong") as client:
        with pytest.raises(openai.AuthenticationError) as refusal:
            client.models.list()
        assert (refusal.value.code, refusal.value.response.headers["www-authenticate"]) == ("invalid_api_key", "Bearer")
        assert client.with_options(api_key="ann's").models.list().data
    with anthropic.Anthropic(base_url=server.url, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.messages.count_tokens(model="scripted", messages=HI)
        assert refusal.value.body["error"]["type"] == "authentication_error"
        assert client.with_options(api_key="bob's").messages.count_tokens(model="scripted", messages=HI).input_tokens


@pytest.mark.parametrize("expect", ["", "\r\nExpect: 100-continue"])
def test_the_refusal_does_not_wait_for_the_body(server, expect):
    reply = raw(server, f"POST /v1/completions HTTP/1.1\r\nContent-Length: 99{expect}")
    assert reply.startswith("HTTP/1.1 401")
    assert ("connection: close" in reply) == bool(expect)


@pytest.mark.parametrize("path", GENERATING)
def test_the_worker_hears_the_priority_and_a_scope_for_each_key_and_salt(server, path, monkeypatch):
    callers, submit = [], WorkerLink.submit
    monkeypatch.setattr(WorkerLink, "submit", lambda *given: callers.append(given[3]) or submit(*given))
    for headers, salt in [(ANN, None), (BOB, None), (ANN, "x"), (BOB, "x"), (ANN, "key-2"), (ANN, "x")]:
        generate(server, path, headers, cache_salt=salt, priority=-3)
    assert [(caller.tenant, caller.priority) for caller in callers[:2]] == [("key-1", -3), ("key-2", -3)]
    assert len({caller.cache_scope for caller in callers}) == 5
    assert callers[2] == callers[5]
    assert server.http.post(path, json=GENERATING[path] | {"priority": 2**63}, headers=ANN).status_code == 400


def test_another_keys_response_is_not_found_by_any_way_in(server):
    response = generate(server, "/v1/responses", ANN).json()
    path, reference = f"/v1/responses/{response['id']}", {"type": "item_reference", "id": response["output"][0]["id"]}
    for body in ({"input": "hi", "previous_response_id": response["id"]}, {"input": [reference]}):
        assert server.http.post("/v1/responses", json=body, headers=BOB).status_code == 404
    assert server.http.get(path, headers=BOB).status_code == server.http.delete(path, headers=BOB).status_code == 404
    assert server.http.get(path, headers=ANN).json() == response


def test_a_flood_of_responses_evicts_only_from_the_key_that_holds_most():
    stores, entry = ResponseStores(4 * ENTRY_BYTES), StoredResponse(b"", b"")
    flood, quiet = stores.of("flood"), stores.of("quiet")
    quiet.put("old", entry)
    for number in range(9):
        assert flood.put(str(number), entry)
    assert not flood.put("huge", StoredResponse(bytes(2 * ENTRY_BYTES + 1), b""))
    assert quiet.put("new", entry)
    assert quiet.get("old") == quiet.get("new") == flood.get("7") == flood.get("8") == entry
    with pytest.raises(ApiError):
        flood.get("6")


def test_usage_is_counted_by_key_and_replies_by_the_routes_pattern(server, monkeypatch):
    monkeypatch.setattr(
        "server.inference.metrics.Metrics.collect", lambda _: []
    )  # the scripted worker has no pool to report

    def requests():
        return [server.http.get("/v1/usage", headers=headers).json()["requests"] for headers in (ANN, BOB)]

    ann, bob = requests()
    generate(server, "/v1/completions", BOB)
    assert requests() == [ann, bob + 1]
    for path in ("/v1/responses/private", "/private"):
        server.http.get(path, headers=ANN)
    metrics = server.http.get("/metrics", headers=ANN).text
    assert 'route="/v1/responses/{response_id}",status="404"' in metrics and 'route="other",status="404"' in metrics
    assert "private" not in metrics


@pytest.mark.parametrize("path", ["/v1/cache/reset", "/v1/cache/reset%0A"])
def test_only_the_first_key_resets_the_cache(server, path, monkeypatch):
    async def reset_cache(_):
        return 7

    monkeypatch.setattr(WorkerLink, "reset_cache", reset_cache)
    assert server.http.post(path, headers=BOB).status_code == 403
    assert server.http.post("/v1/cache/reset", headers=ANN).json() == {"dropped_blocks": 7}


def test_one_key_may_fill_the_queue_and_another_still_has_its_share():
    queue = QueueLimit(Settings(api_key="a,b", max_waiting_requests=6), SimpleNamespace(waiting=Counter(a=1)))
    inside, leave = [], asyncio.Event()

    async def prepare(tenant, prompts=1):
        async with queue.place(tenant, prompts):
            inside.append(tenant)
            await leave.wait()

    async def run():
        async with asyncio.TaskGroup() as held:
            for tenant, requests in [("a", [3, 1, 1]), ("b", [1, 1, 1])]:
                for prompts in requests:
                    held.create_task(prepare(tenant, prompts))
                await asyncio.sleep(0)
                with pytest.raises(ApiError, match="its share of 3"):
                    await asyncio.wait_for(prepare(tenant), 5)
            assert inside == ["a", "a", "b", "b"]  # each key's third waits for a thread
            leave.set()
        await prepare("a")

    asyncio.run(run())


def test_a_full_queue_refuses_the_flooding_key_on_every_route_that_does_work(server, monkeypatch):
    monkeypatch.setattr(WorkerLink, "waiting", Counter({"key-1": 4}))
    counting = {
        "/tokenize": {"prompt": "hi"},
        "/detokenize": {"tokens": [5]},
        "/v1/messages/count_tokens": {"messages": HI},
    }
    for path, body in (GENERATING | counting).items():
        refusal = server.http.post(path, json=body, headers=ANN)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    generate(server, "/v1/completions", BOB)


@pytest.mark.parametrize(
    ("origin", "headers", "status"),
    [
        ("http://here:8000", {"host": "here:8000"}, 200),
        ("https://here", {"host": "HERE"}, 200),
        ("https://here", {"host": "here:443"}, 200),
        ("https://outer", {"host": "inner:8000", "sec-fetch-site": "same-origin"}, 200),
        ("http://here", {"host": "here", "sec-fetch-site": "cross-site"}, 403),
        ("http://here:3000", {"host": "here:8000"}, 403),
        ("http://here.example", {"host": "here"}, 403),
        ("null", {"host": "null"}, 403),
        (FRIEND + ".other.example", {}, 403),
    ],
)
def test_a_browser_is_served_only_for_the_servers_own_pages(server, origin, headers, status):
    response = server.http.get("/v1/models", headers=ANN | {"origin": origin} | headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_an_allowed_origin_gets_a_preflight_without_a_key_and_can_read_errors_and_streams(server, monkeypatch):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-sdk"}
    assert server.http.options("/v1/completions", headers=asking | {"origin": "null"}).status_code == 403
    origin = {"origin": FRIEND}
    replies = [server.http.options("/v1/completions", headers=asking | origin)]
    replies += [
        server.http.get("/v1/models", headers=origin),
        generate(server, "/v1/completions", ANN | origin, stream=True),
    ]
    monkeypatch.setattr("server.registry.registry.ModelRegistry.cards", lambda _: 1 / 0)
    replies.append(server.http.get("/v1/models", headers=ANN | origin))
    assert [reply.status_code for reply in replies] == [200, 401, 200, 500]
    assert replies[0].headers["access-control-allow-headers"] == "authorization,x-sdk"
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {FRIEND}
    assert {reply.headers["vary"] for reply in replies[1:]} == {"Origin"}
    assert "Origin" in replies[0].headers["vary"].split(", ")
    assert all("retry-after" in reply.headers["access-control-expose-headers"] for reply in replies[1:])


def test_the_document_asks_for_a_key_where_the_server_does(server):
    paths = json.loads(server.http.get("/openapi.json", headers=ANN).text)["paths"]
    closed, public = paths["/v1/messages"]["post"], paths["/health"]["get"]
    assert closed["security"] == [{"bearer": []}, {"x-api-key": []}] and {"401", "403"} < closed["responses"].keys()
    assert "security" not in public and "401" not in public["responses"]


@pytest.mark.parametrize(
    ("address", "keys", "warns"),
    [("0.0.0.0", (), True), ("::", (), True), ("0.0.0.0", "k", False), ("127.0.0.2", (), False), ("::1", (), False)],
)
def test_listening_beyond_loopback_without_a_key_warns(address, keys, warns):
    with capture_logs() as events:
        warn_if_open(Settings(api_key=keys), address)
    assert [event["event"] for event in events] == ["no_api_key"] * warns


def test_only_the_first_key_sees_other_keys_in_the_metrics_and_the_public_sees_totals(byte_level):
    with ScriptedServer(byte_level, api_key="ann: ann's,bob: bob's,eve: eve's", public_metrics=True) as server:
        for headers in ANN, BOB, {"x-api-key": "eve's"}:
            generate(server, "/v1/completions", headers)
        callers = ANN, BOB, {}, {"x-api-key": "wrong"}
        scrapes = [server.http.get("/metrics", headers=headers).text for headers in callers]
    assert [set(re.findall('key="(.*?)"', text)) for text in scrapes] == [{"ann", "bob", "eve"}, {"bob"}, set(), set()]
    assert {re.search(r"^vllm:generation_tokens_total.* (.*)", text, re.MULTILINE)[1] for text in scrapes} == {"3.0"}
