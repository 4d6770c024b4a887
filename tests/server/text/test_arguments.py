"""Arguments that are not written in JSON: their types when read, and their schemas when enforced."""

import json

import pytest

from server.errors import ApiError
from tests.server.chat_families import family_front
from tests.server.fronts import TEMPLATES, front, tools

STRING, NULL = {"type": "string"}, {"type": "null"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}


def with_x(schema, strict=True):
    parameters = {"properties": {"x": schema}, "required": ["x"], "$defs": {"text": STRING, "tree": TREE}}
    return {"tools": tools(strict, parameters), "tool_choice": "required"}


def read(model, said, body):
    [(_, arguments)] = model.outcome(said, **body)[2]
    return json.loads(arguments)["x"]


@pytest.mark.parametrize("text", ["007", "1", '"quoted"', "[1]", " a\n"])
@pytest.mark.parametrize(
    "schema",
    [
        STRING,
        {"$ref": "#/$defs/text"},
        {"oneOf": [STRING, NULL]},
        {"anyOf": [STRING, NULL]},
        {"type": ["string", "null"]},
    ],
    ids=str,
)
def test_a_bare_string_stays_that_string(schema, text):
    said = f"<tool_call>\n<function=weather>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert front("qwen-xml").allows(said, **with_x(schema))
    assert read(front("qwen-xml"), said, with_x(schema)) == text


def test_bare_null_is_null_only_where_the_schema_allows_that():
    said = "<tool_call><function=weather><parameter=x>null</parameter></function></tool_call>"
    assert read(front("qwen-xml"), said, with_x(STRING)) == "null"
    assert read(front("qwen-xml"), said, with_x({"anyOf": [STRING, NULL]})) is None


@pytest.mark.parametrize(("is_string", "value"), [("true", "12"), ("false", 12)])
def test_a_format_that_marks_strings_needs_no_schema_to_tell_them(is_string, value):
    said = (
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        f'<｜DSML｜parameter name="x" string="{is_string}">12</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )
    model = family_front("deepseek_v4")
    assert read(model, said, with_x({})) == value
    assert model.allows(said, **with_x({"type": ["string", "integer"]}))
    assert model.allows(said, **with_x(STRING)) == (value == "12")


def test_a_python_string_may_hold_a_line_break():
    said = "<|tool_call_start|>[weather(x='a\nb')]<|tool_call_end|>"
    assert read(front("lfm2"), said, with_x(STRING)) == "a\nb"


def test_a_word_after_a_tag_is_no_call_where_only_a_name_follows_the_tag():
    text = "Use <tool_call> to call."
    assert family_front("glm").outcome(text, tools=tools()) == (None, text, [], "stop")


def gemma(value):
    return f"<|tool_call>call:weather{{x:{value}}}<tool_call|>".replace("~", '<|"|>')


@pytest.mark.parametrize(
    ("schema", "good", "value", "bad"),
    [
        (STRING, '~a,"b":{~', 'a,"b":{', "1"),
        ({"enum": ["a", "ab"]}, "~ab~", "ab", "~b~"),
        ({"type": "number", "maximum": 3}, "-1.5", -1.5, "4"),
        ({"anyOf": [STRING, NULL]}, "null", None, "true"),
        ({"type": "array", "items": STRING, "minItems": 2, "maxItems": 3}, "[~a~,~~]", ["a", ""], "[~a~]"),
        ({"type": "array", "maxItems": 1}, "[[1,{k:~v~}]]", [[1, {"k": "v"}]], "[1,2]"),
        ({"type": "object"}, "{a:{},b:[false]}", {"a": {}, "b": [False]}, "[]"),
        (
            {"type": "object", "properties": {"b": STRING, "A": STRING, "c": NULL}, "required": ["b"]},
            "{A:~1~,b:~2~}",
            {"A": "1", "b": "2"},
            "{A:~1~}",
        ),
        ({"type": "string", "pattern": "^a+$"}, '"aa"', "aa", "~b~"),
        ({"$ref": "#/$defs/tree"}, '{kids:[{"kids": []}]}', {"kids": [{"kids": []}]}, '{kids:[{"kids": [1]}]}'),
    ],
)
def test_gemmas_notation_is_held_to_a_strict_schema_and_read_as_json(schema, good, value, bad):
    model = family_front("gemma4")
    assert [model.allows(gemma(each), **with_x(schema)) for each in (good, bad)] == [True, False]
    assert read(model, gemma(good), with_x(schema)) == value


def test_gemma_keeps_its_own_quotes_where_a_strings_rule_is_not_promised():
    assert family_front("gemma4").allows(gemma("~b~"), **with_x({"type": "string", "format": "uri"}, strict=False))


@pytest.mark.parametrize("schema", [{"type": "text"}, {"$ref": "#/$defs/none"}])
def test_a_strict_schema_that_gemma_cannot_be_held_to_is_refused(schema):
    with pytest.raises(ApiError) as refusal:
        family_front("gemma4").prepare(**with_x(schema))
    assert (refusal.value.status, refusal.value.param) == (400, "tools")


def test_tools_whose_schemas_a_template_refuses_are_described_for_it():
    check = "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}{{ p.type + '' }}"
    model = front(check + "{% endfor %}{% endfor %}" + TEMPLATES["mistral-named"])
    assert "You can use these tools" not in model.prompt(**with_x(STRING))
    assert "You can use these tools" in model.prompt(**with_x({"enum": [1]}))
    assert model.allows('[TOOL_CALLS]weather[ARGS]{"x": 1}', **with_x({"enum": [1]}))
