"""Responses and Messages through their SDKs, against the real model."""

import json
import uuid
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, ConfigDict

QUESTION = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"
RESULT = "It is snowing in Paris."
GREEDY = {"temperature": 0}


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid")

    city: Literal["Paris", "Rome"]


def user(content):
    return {"role": "user", "content": content}


def test_all_three_protocols_give_one_answer_streamed_or_not(server):
    chat = server.post("/v1/chat/completions", messages=[user(QUESTION)], max_tokens=20, **GREEDY)
    answer, usage = chat["choices"][0]["message"]["content"], chat["usage"]
    assert "Paris" in answer

    ask = {"model": server.model, "input": QUESTION, "max_output_tokens": 20, **GREEDY}
    with server.openai.responses.stream(**ask) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert "".join(deltas) == response.output_text == server.openai.responses.create(**ask).output_text == answer
    assert (response.usage.input_tokens, response.usage.total_tokens) == (usage["prompt_tokens"], usage["total_tokens"])

    ask = {"model": server.model, "messages": [user(QUESTION)]}
    with server.anthropic.messages.stream(**ask, max_tokens=20, extra_body=GREEDY) as stream:
        text, message = "".join(stream.text_stream), stream.get_final_message()
    assert text == server.anthropic.messages.create(**ask, max_tokens=20, extra_body=GREEDY).content[0].text == answer
    assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", usage["completion_tokens"])
    counted = server.anthropic.messages.count_tokens(**ask).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted == usage["prompt_tokens"]


def test_both_sdks_parse_structured_output_streamed_or_not(server):
    ask = {"model": server.model, "input": QUESTION, "text_format": Place, **GREEDY}
    with server.openai.responses.stream(**ask) as stream:
        place = stream.get_final_response().output_parsed
    assert isinstance(place, Place)
    assert server.openai.responses.parse(**ask).output_parsed == place
    ask = {"model": server.model, "messages": [user(QUESTION)], "max_tokens": 50, "extra_body": GREEDY}
    assert server.anthropic.messages.parse(**ask, output_format=Place).parsed_output == place
    with server.anthropic.messages.stream(**ask, output_format=Place) as stream:
        assert stream.get_final_message().parsed_output == place


def test_a_two_turn_tool_loop_in_responses(server):
    tool = {"type": "function", "name": "weather", "parameters": Place.model_json_schema(), "strict": True}
    ask = {"model": server.model, "tools": [tool, {"type": "web_search"}], **GREEDY}
    forced = {"type": "function", "name": "weather"}
    with server.openai.responses.stream(**ask, input=WEATHER, tool_choice=forced) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    ask |= {"tool_choice": "none", "max_output_tokens": 16}
    second = server.openai.responses.create(**ask, previous_response_id=first.id, input=[result])
    assert "snow" in second.output_text
    replayed = server.openai.responses.create(**ask, input=[user(WEATHER), call, result], store=False)
    assert (replayed.output_text, replayed.usage.input_tokens) == (second.output_text, second.usage.input_tokens)

    assert server.openai.responses.retrieve(second.id).to_dict() == second.to_dict()
    server.openai.responses.delete(second.id)
    for gone in (second, replayed):
        with pytest.raises(openai.NotFoundError, match=gone.id):
            server.openai.responses.retrieve(gone.id)


def test_a_two_turn_tool_loop_in_messages(server):
    tool = {"name": "weather", "input_schema": Place.model_json_schema(), "strict": True}
    ask = {"model": server.model, "tools": [tool], "extra_body": GREEDY}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    with server.anthropic.messages.stream(**ask, messages=[user(WEATHER)], tool_choice=choice, max_tokens=60) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Paris"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [user(WEATHER), {"role": "assistant", "content": first.content}, user([result])]
    second = server.anthropic.messages.create(**ask, messages=history, tool_choice={"type": "none"}, max_tokens=16)
    assert "snow" in second.content[0].text


def test_a_changing_billing_header_does_not_defeat_the_prefix_cache(server):
    rules = {"type": "text", "text": f"{uuid.uuid4()} Be brief.", "cache_control": {"type": "ephemeral"}}

    def cached(nonce):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"}, rules]
        reply = server.anthropic.messages.create(model=server.model, system=system, messages=[user("hi")], max_tokens=1)
        return reply.usage.cache_read_input_tokens

    assert cached("a1") == 0
    assert cached("b2") >= 32


def test_prewarming_caches_the_prompt_and_generates_nothing(server):
    ask = {"input": "Warm these words up for later. " * 12}
    assert server.post("/v1/responses", prompt_cache_options={"prewarm": True}, **ask)["usage"]["output_tokens"] == 0
    usage = server.post("/v1/responses", max_output_tokens=1, **ask)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > usage["input_tokens"] - 33
