"""Responses over a WebSocket, under the keys, the origin check and the limits of every other request."""

import json
import threading

import pytest
from structlog.testing import capture_logs
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.e2e.documented import check
from tests.e2e.live import PATIENCE, wait_until
from tests.server.api.sockets import ENDS, answer, turn
from tests.server.scripted import ScriptedServer


class PausingServer(ScriptedServer):
    paused = threading.Lock()  # the worker answers nothing while a test holds this

    def _answer(self, submit):
        with self.paused:
            return super()._answer(submit)


@pytest.fixture(scope="module")
def keyed(byte_level):
    with PausingServer(byte_level, api_key="one,two", max_body_bytes="100KiB", max_json_depth=8) as server:
        yield server


def open_socket(server, key="one", path="/v1/responses", **options):
    headers = {"authorization": f"Bearer {key}"}
    return connect(f"ws{server.url[4:]}{path}", additional_headers=headers, proxy=None, **options)


def test_the_sdk_goes_on_from_a_response_that_was_not_stored(scripted):
    previous = None
    with scripted.openai.responses.connect(websocket_connection_options={"proxy": None}) as connection:
        for question, reply in ("a", "A."), ("b", "B."), ("c", "C."):
            scripted.will_say(reply)
            connection.response.create(model="scripted", input=question, store=False, previous_response_id=previous)
            response = next(event for event in connection if event.type in ENDS).response
            assert (response.output_text, response.previous_response_id) == (reply, previous)
            previous = response.id
    assert (
        scripted.prompts[-1].replace("<|im_end|>", "") == "[user]a[assistant]A.[user]b[assistant]B.[user]c[assistant]"
    )
    assert scripted.http.get(f"/v1/responses/{previous}").status_code == 404


def test_a_warm_up_gives_no_output_and_the_next_turn_goes_on_from_it(keyed):
    with open_socket(keyed) as socket:
        keyed.will_say("", "length")
        events = turn(socket, input=[{"role": "developer", "content": "d"}], generate=False)
        assert [check("create_response", each, "text/event-stream")["type"][9:] for each in events] == [
            "created",
            "in_progress",
            "completed",
        ]
        keyed.will_say("A.")
        events = turn(socket, input="a", previous_response_id=events[-1]["response"]["id"], stream_id="lane")
    assert keyed.prompts[-1] == "[system]d<|im_end|>[user]a<|im_end|>[assistant]"
    assert {each["stream_id"] for each in events} == {"lane"}


def test_only_its_own_socket_knows_an_unstored_response_and_a_failed_turn_forgets_it(keyed):
    with open_socket(keyed) as socket, open_socket(keyed) as other:
        keyed.will_say("A.")
        first = turn(socket, input="a")[-1]["response"]["id"]
        [elsewhere] = turn(other, input="b", previous_response_id=first)
        assert turn(socket, input="b", previous_response_id=first, temperature=-1)[0]["error"]["param"] == "temperature"
        [afterwards] = turn(socket, input="b", previous_response_id=first)
    for refusal in elsewhere, afterwards:
        assert (refusal["status"], refusal["error"]["code"]) == (400, "previous_response_not_found")


def test_a_stored_response_belongs_to_the_sockets_key(keyed):
    with open_socket(keyed) as socket, open_socket(keyed, "two") as other:
        keyed.will_say("A.")
        stored = turn(socket, input="a", store=True)[-1]["response"]["id"]
        assert turn(other, input="b", previous_response_id=stored)[0]["type"] == "error"
    assert keyed.http.get(f"/v1/responses/{stored}", headers={"x-api-key": "one"}).status_code == 200


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"key": "three"}, 401, "API key"),
        ({"origin": "http://localhost:1"}, 403, "origin"),
        ({"path": "/health"}, 404, "WebSocket"),
    ],
)
def test_the_handshake_meets_the_guards(keyed, options, status, words):
    with pytest.raises(InvalidStatus) as caught:
        open_socket(keyed, **options)
    assert (
        caught.value.response.status_code == status
        and words in json.loads(caught.value.response.body)["error"]["message"]
    )


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("{", "not a JSON object"),
        (b"\xff", "not a JSON object"),
        ('{"type": "response.steer"}', "response.create"),
        ('{"type": "response.create", "input": 1}', "input"),
        ('{"type": "response.create", "input": "a", "x": [[[[[[[[[]]]]]]]]]}', "max-json-depth"),
    ],
)
def test_a_bad_message_gets_an_error_and_the_socket_goes_on(keyed, message, words):
    with open_socket(keyed) as socket:
        socket.send(message)
        [refusal] = answer(socket)
        assert refusal["status"] == 400 and words in refusal["error"]["message"] and refusal["error"]["code"]
        keyed.will_say("A.")
        assert turn(socket, input="a")[-1]["type"] == "response.completed"


def test_a_message_beyond_the_limit_on_bodies_closes_the_socket(keyed):
    with open_socket(keyed) as socket, pytest.raises(ConnectionClosed) as caught:
        turn(socket, input="a" * 110_000)
    assert caught.value.rcvd.code == 1009


def test_messages_are_answered_in_order(keyed):
    with open_socket(keyed) as socket:
        for reply in "AB":
            keyed.will_say(reply)
            socket.send(json.dumps({"type": "response.create", "input": "a"}))
        assert [answer(socket)[-1]["response"]["output"][0]["content"][0]["text"] for _ in "AB"] == ["A", "B"]


def test_a_message_too_many_is_refused_under_its_own_stream_id(keyed):
    with open_socket(keyed) as socket:
        keyed.will_say("Half", "never")
        started = len(keyed.prompts)
        for number in range(11):
            socket.send(json.dumps({"type": "response.create", "input": "a", "stream_id": f"s{number}"}))
        refusals = [answer(socket)[-1] for _ in range(2)]
        wait_until(lambda: len(keyed.prompts) > started, "the first request to start")
    assert [(each["status"], each["stream_id"]) for each in refusals] == [(429, "s9"), (429, "s10")]


@pytest.mark.parametrize("label", [{}, {"stream_id": "lane"}])
def test_a_refusal_never_overtakes_an_earlier_message_of_its_stream(keyed, label):
    with open_socket(keyed) as socket:
        for _ in range(9):
            keyed.will_say("A.")
        with keyed.paused:
            for _ in range(11):
                socket.send(json.dumps({"type": "response.create", "input": "a", "store": False} | label))
            socket.send(json.dumps({"type": "response.create", "input": "a", "stream_id": "last"}))
            assert answer(socket)[-1]["stream_id"] == "last"
        ends = [answer(socket)[-1] for _ in range(11)]
    assert [each.get("status", each["type"]) for each in ends] == ["response.completed"] * 9 + [429] * 2
    assert {each.get("stream_id") for each in ends} == {label.get("stream_id")}


def test_a_message_of_an_unknown_type_is_refused_under_its_stream_id(keyed):
    with open_socket(keyed) as socket:
        assert turn(socket, type="response.steer", stream_id="lane")[0]["stream_id"] == "lane"


def test_leaving_ends_the_request_and_its_line_in_the_log_says_so(keyed):
    with capture_logs() as logged:
        with open_socket(keyed) as socket:
            keyed.will_say("Half", "never")
            socket.send(json.dumps({"type": "response.create", "input": "a"}))
            socket.recv(PATIENCE)
        lines = wait_until(lambda: [each for each in logged if each.get("status") == 499], "the request's end")
    assert (lines[0]["message"], lines[0]["key"]) == ("POST /v1/responses", "key-1")
