"""Schemas with keywords that a grammar lacks: what is still enforced, and that no fitting value is ruled out."""

import itertools
import json
import random

import jsonschema
import pytest

from engine.messages import SchemaCheck
from engine.structured.misfit import find_misfit
from server.errors import ApiError
from server.text.schemas.patterns import followable
from tests.server.fronts import front

BOOLEANS = {
    "type": "object",
    "properties": {name: {"type": "boolean"} for name in "abc"},
    "additionalProperties": False,
}
KINDS = {"type": "object", "properties": {"kind": {"type": "string"}, "a": {"type": "boolean"}}, "required": ["kind"]}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
OBJECTS = [dict.fromkeys(names, True) for count in range(4) for names in itertools.combinations("abc", count)]
KINDED = [{"kind": kind} | more for kind in ("", "x", "xy", "xyz", "é") for more in ({}, {"a": True})]
LISTS = [list(each) for count in range(4) for each in itertools.product("xyz", repeat=count)]


def allows(schema, value):
    return front("hermes").allows(json.dumps(value, ensure_ascii=False), json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (BOOLEANS | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]}, OBJECTS),
        (BOOLEANS | {"not": {"required": ["a", "b"]}}, OBJECTS),
        (BOOLEANS | {"not": {"anyOf": [{"required": ["a"]}, {"required": ["c"]}]}}, OBJECTS),
        (BOOLEANS | {"dependentRequired": {"a": ["b"], "c": ["a"]}}, OBJECTS),
        (BOOLEANS | {"$schema": "http://json-schema.org/draft-04/schema#", "dependencies": {"a": ["c"]}}, OBJECTS),
        (BOOLEANS | {"propertyNames": {"enum": ["a", "c"]}}, OBJECTS),
        (KINDS | {"if": {"properties": {"kind": {"const": "xy"}}}, "then": {"required": ["a"]}}, KINDED),
        (KINDS | {"if": {"properties": {"kind": {"enum": ["x", "é"]}}}, "else": {"required": ["a"]}}, KINDED),
        ({"type": "array", "items": {"enum": list("xyz")}, "uniqueItems": True, "maxItems": 2}, LISTS),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["x", 1, None, []]),
        ({"not": {"type": ["string", "null"]}}, ["x", 1, None, []]),
        ({"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d).{3,}$"}, ["aB1", "ab1", "aBc", "B1"]),
        ({"type": "string", "format": "no-such", "maxLength": 2}, ["ab", "abc"]),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_the_grammar_takes_exactly_the_values_that_fit(schema, values):
    validator = jsonschema.validators.validator_for(schema)(schema)
    expected = [validator.is_valid(value) for value in values]
    assert [allows(schema, value) for value in values] == expected and len(set(expected)) == 2


@pytest.mark.parametrize(
    ("hard", "fitting"),
    [
        ({"type": "string", "pattern": ZOD_EMAIL}, "a.b@c.org"),
        ({"type": "string", "pattern": r"^(a+)-\1$"}, "aa-aa"),
        ({"type": "string", "pattern": r"\bx(?<!y)$"}, "a x"),
        ({"type": "array", "contains": {"const": 1}, "uniqueItems": True}, [2, 1]),
        ({"type": "object", "patternProperties": {"^a": {}, "b$": {}}, "additionalProperties": False}, {"ab": 1}),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 1.5),
        ({"type": "array", "items": {"$ref": "#/properties/hard", "maxItems": 1}}, [[[]]]),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_one_hard_keyword_leaves_the_rest_of_the_schema_in_force(hard, fitting):
    schema = {"properties": {"speed": {"enum": ["p7"]}, "hard": hard}, "required": ["speed"], "type": "object"}
    assert allows(schema, {"speed": "p7", "hard": fitting})
    assert not allows(schema, {"speed": "p8", "hard": fitting}) and not allows(schema, {"speed": "p7", "hard": True})
    assert front("hermes").prepare(json_schema=schema).prompts[0].enforcement.leaves_checks


def test_a_schema_that_the_grammar_enforces_whole_is_not_checked_again():
    assert not front("hermes").prepare(json_schema=BOOLEANS | {"required": ["a"]}).prompts[0].enforcement.leaves_checks


def test_random_schemas_never_rule_out_a_value_that_fits():
    chance = random.Random(0)

    def condition(depth):
        names = chance.sample("abc", chance.randint(1, 2))
        simple = [{"required": names}, {"properties": {names[0]: {"const": chance.random() < 0.5}}}]
        if not depth:
            return chance.choice(simple)
        inner = [condition(depth - 1) for _ in range(3)]
        return chance.choice(
            [
                {"not": inner[0]},
                {chance.choice(["oneOf", "anyOf"]): inner},
                dict(zip(("if", "then", "else"), inner, strict=True)),
                {"dependentSchemas": {names[0]: inner[0]}},
            ]
        )

    values = [
        dict(zip(each, truths, strict=True))
        for each in OBJECTS
        for truths in itertools.product([True, False], repeat=len(each))
    ]
    for _ in range(40):
        schema = BOOLEANS | condition(chance.randint(1, 2))
        if fitting := [value for value in values if jsonschema.Draft202012Validator(schema).is_valid(value)]:
            model = front("hermes")
            grammar = model.prepare(json_schema=schema).prompts[0].sampling.grammar
            for value in fitting:
                matcher, tokens = model.matchers.start(grammar), model.tokenizer.encode(json.dumps(value), False)
                assert matcher.try_consume_tokens(tokens) == len(tokens), (schema, value)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^[(?=]\(?=a\\b$", [r"^[(?=]\(?=a\\b$"]),
        ("^(?!(a|b)[)])c(?<=c)$", ["^c$"]),
        ("^(?=a)x|y", ["^x|y"]),
        ("^(?=a|b)(?!c)(x|y)", ["^(x|y)", "^(?:a|b)"]),
    ],
)
def test_only_real_look_around_leaves_a_pattern(pattern, expected):
    assert followable(pattern) == expected


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "pattern": "("}, "unclosed"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"properties": {f"p{number}": {} for number in range(1001)}}, "1001 optional properties"),
    ],
    ids=["unsatisfiable", "pattern", "reference", "size"],
)
def test_a_schema_that_no_relaxing_mends_is_refused_at_once(schema, words):
    with pytest.raises(ApiError, match=words) as caught:
        front("hermes").prepare(json_schema=schema)
    assert (caught.value.status, caught.value.param) == (400, "json_schema")


@pytest.mark.parametrize(("count", "required"), [(1000, False), (3000, True)])
def test_the_largest_objects_are_followed_to_their_end(count, required):
    value = {f"p{number}": True for number in range(count)}
    inner = {
        "type": "object",
        "properties": {name: {"type": "boolean"} for name in value},
        "required": [*value] * required,
    }
    assert allows({"properties": {"a": inner}}, {"a": value if required else {"p0": True, "p998": True}})


@pytest.mark.parametrize(
    ("schema", "value", "misfit"),
    [
        ({"pattern": r"^(?<word>\p{L}+)$"}, "é", ""),
        ({"items": {"pattern": ZOD_EMAIL}}, ["a..b@c.org"], "it breaks the keyword 'pattern' at $[0]"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 0}]}, 1, "it breaks the keyword 'oneOf' at $"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1}, "it breaks the keyword 'dependencies' at $"),
    ],
)
def test_the_last_check_names_the_keyword_and_the_place(schema, value, misfit):
    assert find_misfit(SchemaCheck(schema, json.dumps(value))) == misfit


DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
PAIR = [{"type": "string"}, {"type": "integer"}]
CAPITALS = {r"^\p{Lu}+$": {"type": "integer"}, r"^\p{Lu}": {"minimum": 1}}


@pytest.mark.parametrize("draft", [None, DRAFT_4, DRAFT_7, "https://json-schema.org/draft/2020-12/schema"])
@pytest.mark.parametrize(
    ("schema", "fitting", "unfitting"),
    [
        ({"multipleOf": 0.01}, ["0.07", "19.99", "3", "1e40", "12345678901234567.89"], ["0.075", "1e-30"]),
        ({"type": "integer", "multipleOf": 1.5}, ["3", "3.0", "3e2"], ["4.5", "4", "true"]),
        ({"enum": [0.1, 2]}, ["0.1", "0.10", "2.0"], ["0.2"]),
        ({"items": PAIR}, ['["a", 1]', '["a"]', '["a", 1, null]'], ['[1, "a"]']),
        ({"items": PAIR, "additionalItems": False}, ['["a", 1]'], ['["a", 1, 2]']),
        ({"prefixItems": PAIR, "items": {"type": "null"}}, ['["a", 1, null]'], ['["a", 1, 2]', "[null]"]),
        ({"minimum": 0, "exclusiveMinimum": True}, ["0.5"], ["0"]),
        ({"maximum": 5, "exclusiveMaximum": False}, ["5", "3"], ["5.5"]),
        ({"minimum": 1, "exclusiveMinimum": 0.5, "exclusiveMaximum": 2}, ["1"], ["2"]),
        ({"pattern": r"^\p{Lu}\p{Ll}+$"}, ['"Émile"'], ['"émile"', '"Émile\\n"']),
        ({"items": {"$ref": "#"}, "pattern": r"^\p{Lu}"}, ['[["É"]]'], ['[["é"]]']),
        ({"items": {"$schema": DRAFT_7, "pattern": r"^\p{Lu}"}}, ['["É"]'], ['["é"]']),
        ({"patternProperties": CAPITALS, "additionalProperties": False}, ['{"É": 1}'], ['{"É": 0}', '{"é": 1}']),
        ({"patternProperties": CAPITALS}, ['{"Éa": 1.5}', '{"é": 0}'], ['{"É": 1.5}']),
        ({"pattern": r"^\W[^\w-.][\D]\bx$"}, ['"éé٣x"'], ['"aé٣x"', '"é-٣x"', '"éé3x"']),
        ({"pattern": r"^(?<a>[^])\k<a>\u{1F600}[\uD83D\uDE00]\cJ[$]$"}, ['"aa😀😀\\n$"'], ['"ab😀😀\\n$"']),
        ({"enum": [{"$schema": "a"}]}, ['{"$schema": "a"}'], ["{}"]),
        ({"properties": {"$schema": {"type": "string"}}}, ['{"$schema": "a"}'], ['{"$schema": 1}']),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_last_check_takes_exactly_the_values_that_fit_under_any_draft(draft, schema, fitting, unfitting):
    if draft:
        schema = schema | {"$schema": draft}
    assert [find_misfit(SchemaCheck(schema, text)) for text in fitting] == [""] * len(fitting)
    for text in unfitting:
        assert find_misfit(SchemaCheck(schema, text)).startswith("it breaks"), text


def test_unevaluated_properties_know_the_names_that_a_unicode_pattern_covers():
    schema = {"allOf": [{"patternProperties": CAPITALS}], "unevaluatedProperties": False}
    assert find_misfit(SchemaCheck(schema, '{"É": 1}')) == ""
    assert "unevaluatedProperties" in find_misfit(SchemaCheck(schema, '{"é": 1}'))


def test_the_last_check_reads_no_file_that_a_schema_names(tmp_path):
    (other := tmp_path / "other.json").write_text('{"type": "string"}')
    assert "cannot be applied" in find_misfit(SchemaCheck({"not": {"$ref": other.as_uri()}}, "1"))
