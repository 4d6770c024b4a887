"""A reply that breaks a keyword which no grammar enforces is never reported as a normal stop."""

import json
import re
from collections import Counter

import pytest

from tests.server.scripted import call

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "hi"}]}
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
UNFIT, FIT = '{"a": [1, 1, 1, 1]}', '{"a": [1, 2]}'


def tool(strict):
    return {"tools": [{"function": {"name": "f", "parameters": UNIQUE, "strict": strict}}], "tool_choice": "required"}


def test_a_whole_reply_is_drawn_again_and_counts_only_the_tokens_that_it_keeps(scripted):
    for text in FIT, UNFIT, UNFIT, FIT:
        scripted.will_say(text)
    at_once, redrawn = (scripted.post(CHAT, **ASK, json_schema=UNIQUE) for _ in range(2))
    assert redrawn["choices"] == at_once["choices"] and redrawn["usage"] == at_once["usage"]
    assert redrawn["choices"][0]["message"]["content"] == FIT


@pytest.mark.parametrize(
    ("body", "said", "param"),
    [({"json_schema": UNIQUE}, UNFIT, "json_schema"), (tool(True), call("f", UNFIT), "tools")],
)
def test_after_four_draws_the_error_names_the_keyword(scripted, body, said, param):
    for _ in range(4):
        scripted.will_say(said)
    response = scripted.http.post(CHAT, json=ASK | body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "schema_not_met", param)
    assert "'uniqueItems' at $.a" in error["message"]


def test_a_stream_ends_with_the_error_and_without_a_finish_reason(scripted):
    scripted.will_say(UNFIT)
    *chunks, last = scripted.stream(CHAT, **ASK, json_schema=UNIQUE)
    assert "uniqueItems" in last["error"]["message"] and not any(each["choices"][0]["finish_reason"] for each in chunks)
    scripted.will_say(FIT)
    assert scripted.stream(CHAT, **ASK, json_schema=UNIQUE)[-1]["choices"][0]["finish_reason"] == "stop"


def test_the_metrics_count_a_choice_once_by_how_it_really_ended(scripted):
    def ends():
        lines = re.findall(
            r'vllm:request_success_total{.*finished_reason="(\w+)".*} (.+)', scripted.http.get("/metrics").text
        )
        return Counter({reason: float(count) for reason, count in lines})

    before = ends()
    for text in UNFIT, FIT, UNFIT:
        scripted.will_say(text)
    scripted.post(CHAT, **ASK, json_schema=UNIQUE)
    scripted.stream(CHAT, **ASK, json_schema=UNIQUE)
    assert ends() - before == {"stop": 1, "error": 1}


def test_in_responses_the_item_is_never_done(scripted):
    scripted.will_say(UNFIT)
    text = scripted.http.post("/v1/responses", json={"input": "hi", "json_schema": UNIQUE, "stream": True}).text
    assert "event: response.failed" in text and "output_item.done" not in text


def test_a_reply_that_was_cut_off_and_a_tool_that_is_not_strict_are_not_checked(scripted):
    scripted.will_say(UNFIT, "length")
    assert scripted.post(CHAT, **ASK, json_schema=UNIQUE)["choices"][0]["finish_reason"] == "length"
    scripted.will_say(call("f", UNFIT))
    [made] = scripted.post(CHAT, **ASK, **tool(False))["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == json.loads(UNFIT)
