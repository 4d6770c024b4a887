"""Grammars that must never reach the worker."""

import pytest
from llguidance import LLMatcher

from server.errors import ApiError
from server.grammar_check import GrammarChecker
from tests.server.conftest import sentencepiece_style

schema = LLMatcher.grammar_from_json_schema


def chain(links):
    definitions = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(links)}
    return schema({"$defs": definitions | {f"d{links}": {"type": "string"}}, "$ref": "#/$defs/d0"})


@pytest.fixture(scope="module")
def checker():
    return GrammarChecker(sentencepiece_style(legacy=False))


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        (schema({"type": "integer", "minimum": 5, "maximum": 1}), "Unsatisfiable"),
        ('start: start "a"', "no text"),
        ("start: /(/", "invalid regex"),
        (schema({"const": "a" * 2**20}), "at most 1048576"),
        (chain(8000), "too deep"),
        ("start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(30000)) + 'r30000: "b"', "too deep"),
    ],
    ids=["unsatisfiable", "endless", "regex", "long", "references", "rules"],
)
def test_a_broken_or_huge_grammar_is_a_400_and_the_next_one_is_checked_as_ever(checker, grammar, words):
    for _ in range(2):
        with pytest.raises(ApiError, match=words) as caught:
            checker.check(grammar, "response_format")
        assert (caught.value.status, caught.value.param) == (400, "response_format")
    checker.check(chain(50 + len(words)))


def test_a_schema_that_takes_too_long_to_compile_is_a_400():
    wide = schema({"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(8000)}})
    with pytest.raises(ApiError, match=r"more than 0\.05 seconds"):
        GrammarChecker(sentencepiece_style(legacy=False), seconds=0.05).check(wide)
