"""Grammars that must never reach the worker."""

import asyncio
from pathlib import Path

import pytest
from llguidance import LLMatcher

from server.errors import ApiError
from server.text.grammar_check import GrammarChecker
from tests.e2e.live import PATIENCE, wait_until
from tests.server.conftest import sentencepiece_style

schema = LLMatcher.grammar_from_json_schema


def chain(links):
    definitions = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(links)}
    return schema({"$defs": definitions | {f"d{links}": {"type": "string"}}, "$ref": "#/$defs/d0"})


@pytest.fixture(scope="module")
def checker():
    return GrammarChecker(sentencepiece_style(legacy=False).vocabulary)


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
            asyncio.run(checker.check(grammar, "response_format"))
        assert (caught.value.status, caught.value.param) == (400, "response_format")
    asyncio.run(checker.check(chain(50 + len(words))))


def wide(name="p"):
    """Takes many seconds to compile."""
    return schema({"type": "object", "properties": {f"{name}{i}": {"type": "string"} for i in range(12000)}})


def trials(checker):
    pid = checker._process.process.pid
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def test_a_schema_that_takes_too_long_to_compile_is_a_400():
    with pytest.raises(ApiError, match=r"more than 0\.05 seconds"):
        asyncio.run(GrammarChecker(sentencepiece_style(legacy=False).vocabulary, seconds=0.05).check(wide()))


def test_quick_grammars_pass_slow_ones_and_a_trial_ends_when_its_last_client_has_left():
    checker = GrammarChecker(sentencepiece_style(legacy=False).vocabulary, seconds=PATIENCE)

    async def main():
        first, twin, *others = slow = [asyncio.create_task(checker.check(wide(name))) for name in "aabc"]
        await asyncio.sleep(0)
        await checker.check(chain(3))
        assert not any(task.done() for task in slow)
        [child] = trials(checker)
        for task in (first, *others):
            task.cancel()
        await checker.check(chain(4))
        assert trials(checker) == [child] and not twin.done()
        twin.cancel()
        await checker.check(chain(5))
        assert trials(checker) == []

    asyncio.run(main())


def test_the_death_of_the_trial_process_fails_only_the_grammars_that_it_had():
    checker = GrammarChecker(sentencepiece_style(legacy=False).vocabulary, seconds=1)

    async def main():
        slow = asyncio.create_task(checker.check(wide()))
        await asyncio.sleep(0)
        checker._process.process.kill()
        with pytest.raises(ApiError, match="ended with status -9"):
            await slow
        wait_until(lambda: checker._process.ended, "its end")
        await checker.check(chain(3))

    asyncio.run(main())
