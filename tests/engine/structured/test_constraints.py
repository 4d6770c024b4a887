"""Bans, budgets for thinking and the bound on numbers, in an engine whose random model knows nothing of them."""

import json
import re

import pytest
from llguidance import LLMatcher

from engine.sampling import ThinkingBudget
from engine.token_lists import TokenSet
from tests.engine.harness import engine_with_blocks, generate, make_engine, one_by_one, random_model
from tests.engine.structured.grammars import EOS, ID, WORDS, ask, regex, text

NEVER_ENDS = {EOS: -100.0, 1: -100.0}
THREES = {ID["3"]: 100.0}


def tokens(spelled):
    return tuple(ID[char] for char in spelled)


def budget(count, opened=True, anywhere=False, closing="!</t>"):
    fields = {"opener": "<t>", "closer": "</t>", "opened": opened, "anywhere": anywhere}
    return ThinkingBudget(tokens=count, closing=tokens(closing), **fields)


def schema(value):
    wanted = {"type": "object", "properties": {"v": value}, "required": ["v"], "additionalProperties": False}
    return LLMatcher.grammar_from_json_schema(wanted, overrides={"whitespace_flexible": False})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def say(folder):
    engine = make_engine(folder, speculative="off", **WORDS)
    return lambda *arguments, **fields: one_by_one(engine, [ask(*arguments, **fields)])[0]


@pytest.mark.parametrize("count", [0, 1, 7])
def test_thinking_is_closed_after_exactly_its_budget_and_the_answer_follows(say, count):
    assert text(say(logit_bias=THREES, thinking_budget=budget(count), max_tokens=count + 8)) == "3" * count + "!</t>333"


@pytest.mark.parametrize(
    ("pattern", "options", "expected"),
    [
        ("<t>[3!]*</t>ok", {"opened": False}, "<t>333!</t>ok"),
        ("no<t>3{9}!?</t>", {"opened": False}, "no<t>333333333!?</t>"),
        ("no<t>[3!]*</t>", {"opened": False, "anywhere": True}, "no<t>333!</t>"),
        ("3</t>3{9}[3!]", {}, "3</t>3{10}"),
        ("33</t>[3!]{4}", {}, "33</t>3333"),
    ],
    ids=["opened by the model", "a tag in the answer", "among headers", "closed in time", "closing when it runs out"],
)
def test_only_thinking_counts_against_the_budget(say, pattern, options, expected):
    reply = say(regex(pattern), logit_bias=THREES, thinking_budget=budget(3, **options))
    assert re.fullmatch(expected, text(reply)) and reply.finish == "stop"


def test_a_bad_word_is_stopped_at_its_last_token_and_only_allowed_tokens_come(say):
    allowed, bias = TokenSet.of(tokens("xyz")), {ID["x"]: 100.0, ID["y"]: 50.0, ID["3"]: 100.0}
    assert text(say(allowed_token_ids=allowed, logit_bias=bias, bad_words=(tokens("xxx"),), max_tokens=7)) == "xxyxxyx"
    assert text(say(allowed_token_ids=allowed, logit_bias=bias, bad_words=(tokens("x"),), max_tokens=3)) == "yyy"


def test_min_tokens_holds_beside_a_ban(say):
    reply = say(logit_bias={EOS: 100.0, ID["y"]: 50.0}, bad_words=(tokens("x"),), min_tokens=3)
    assert reply.tokens == [*tokens("yyy"), EOS]


def test_a_number_ends_although_the_model_would_go_on(say):
    reply = say(schema({"type": "number"}), logit_bias=THREES | {ID["."]: 50.0, ID["e"]: 30.0})
    assert text(reply) == f'{{"v":{"3" * 32}.{"3" * 32}e333}}' and reply.finish == "stop"


@pytest.mark.parametrize("value", [{"type": "string", "maxLength": 50}, {"type": "string", "pattern": "^[0-9]{50}$"}])
def test_digits_in_a_string_are_not_a_number(say, value):
    assert json.loads(text(say(schema(value), logit_bias=THREES)))["v"].endswith("3" * 49)


def test_a_pattern_of_the_callers_own_has_no_bound_on_digits(say):
    assert text(say(regex("[0-9]+"), logit_bias=THREES, max_tokens=60)) == "3" * 60


def test_constraints_change_no_bit_under_drafts_and_preemption(folder):
    few = dict.fromkeys(range(10, 13), 9.0) | NEVER_ENDS
    mixed = [
        ask(temperature=1.0, n=6, logit_bias=few, thinking_budget=budget(21), logprobs=1),
        ask(logit_bias=few, bad_words=((10, 10, 10), (11, 12), (12, 12)), prompt=range(5, 70)),
        ask(temperature=0.8, n=5, allowed_token_ids=TokenSet.of(range(10, 12))),
        ask(schema({"type": "number"}), logit_bias=THREES),
    ]
    alone = one_by_one(make_engine(folder, speculative="off", **WORDS), mixed)
    engine = engine_with_blocks(folder, 16, speculative="ngram", speculative_tokens=5, **WORDS)
    assert generate(engine, mixed) == alone
    assert all(reply.tokens[21:26] == list(tokens("!</t>")) for reply in alone[:6])
    assert engine.stats().preemptions and engine.stats().accepted_draft_tokens
