"""Calls whose keys are tags of their own, with objects and arrays as tags within them, as MiniMax M3 writes them."""

import functools
import json

import pytest

from tests.server.fronts import Front, byte_tokenizer, template, tools

MARK = "]<]ns[>["
TEMPLATE = (
    "{% macro xml(key, value) %}~<{{ key }}>{% if value is mapping %}"
    "{% for k, v in value.items() %}{{ xml(k, v) }}{% endfor %}{% elif value is string %}{{ value }}"
    "{% elif value is iterable %}{% for v in value %}{{ xml('item', v) }}{% endfor %}"
    "{% else %}{{ value | tojson }}{% endif %}~</{{ key }}>{% endmacro %}"
    + template(
        '~<invoke name="{{ f.name }}">{% for k, v in f.arguments.items() %}{{ xml(k, v) }}{% endfor %}'
        '~</invoke>{{ "\n" }}',
        "~<tool_call>\n%s~</tool_call>",
    )
).replace("~", MARK)
STOP = {"type": "object", "properties": {"item": {"type": "string"}, "days": {"type": "integer"}}, "required": ["item"]}
TRIP = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "stops": {"type": "array", "items": STOP}, "tags": {"type": "array"}},
    "required": ["code"],
}
ARGUMENTS = {"code": "007", "stops": [{"item": "a <b>", "days": 2}, {"item": ""}], "tags": []}
CALL = (
    '~<tool_call>\n~<invoke name="weather">~<code>007~</code>~<stops>~<item>~<item>a <b>~</item>~<days>2~</days>'
    "~</item>~<item>~<item>~</item>~</item>~</stops>~<tags>~</tags>~</invoke>\n~</tool_call>"
).replace("~", MARK)


@functools.cache
def model(is_token):
    return Front(TEMPLATE, byte_tokenizer(special=[MARK] * is_token))


@pytest.mark.parametrize("is_token", [True, False])
def test_nested_values_are_read_by_their_schema(is_token):
    _, text, [(name, arguments)], finish = model(is_token).outcome(f"Well.{CALL}", tools=tools(parameters=TRIP))
    assert (text, name, json.loads(arguments), finish) == ("Well.", "weather", ARGUMENTS, "tool_calls")


@pytest.mark.parametrize("is_token", [True, False])
def test_the_grammar_takes_the_templates_own_spelling_and_holds_it_to_the_schema(is_token):
    body = {"tools": tools(strict=True, parameters=TRIP), "tool_choice": "required"}
    assert model(is_token).template.tool_support(True).format.write([("weather", ARGUMENTS)]) == CALL
    assert model(is_token).allows(CALL, **body)
    for right, wrong in (">2", ">two"), ("</days>", "</day>"), ("code>", "cod>"):
        assert not model(is_token).allows(CALL.replace(right, wrong), **body)
