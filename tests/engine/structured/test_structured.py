"""Grammars, min_tokens and the cache reset, in an engine whose random model knows nothing of either."""

import copy
import itertools
import json
import re
import threading
import time

import jsonschema
import pytest
import torch

from engine.messages import Abort, ResetCache, Submit, Vocabulary
from engine.sampling import Sampling
from engine.structured.constraint import Constraint
from engine.structured.matchers import Matchers
from tests.engine.harness import engine_with_blocks, generate, make_engine, one_by_one, random_model
from tests.engine.simulation import make_sampling
from tests.engine.structured.grammars import (
    END_OF_TURN,
    EOS,
    ID,
    JSON,
    MIXED,
    SCHEMA,
    WORDS,
    ask,
    regex,
    text,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random_model(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return make_engine(folder, speculative="off", **WORDS)


@pytest.fixture(scope="module")
def alone(engine):
    return one_by_one(engine, MIXED)


def test_each_choice_follows_the_grammar_in_its_own_way_whatever_the_bias(alone):
    for reply in alone[:19]:
        assert reply.finish == "stop"
        jsonschema.validate(json.loads(text(reply)), SCHEMA)
    assert len({text(reply) for reply in alone[:18]}) == 18


def test_min_tokens_puts_the_stop_off_exactly_that_long(alone):
    assert re.fullmatch("(xyz ){9}[xy]{5}", text(alone[-2]))
    assert alone[-2].tokens[41:] == [END_OF_TURN]
    assert alone[-1].tokens == [9] * 22 + [EOS]


@pytest.mark.parametrize("drafts", ["ngram", "model"])
def test_a_mixed_batch_with_drafts_and_preemption_changes_no_bit(folder, alone, drafts):
    speculative = "ngram" if drafts == "ngram" else str(folder)
    engine = engine_with_blocks(folder, 24, speculative=speculative, speculative_tokens=5, **WORDS)
    assert generate(engine, MIXED) == alone
    stats = engine.stats()
    assert stats.preemptions
    assert 0 < stats.accepted_draft_tokens < stats.draft_tokens


def test_logprobs_stay_the_models_own(engine):
    free, held = generate(engine, [ask(grammar, max_tokens=1, logprobs=3) for grammar in (None, regex("~+"))])
    assert held.tokens == [ID["~"]] != free.tokens
    assert held.logprobs[0].top == free.logprobs[0].top
    assert held.logprobs[0].value < free.logprobs[0].value


@pytest.mark.parametrize(
    ("pattern", "fields", "expected", "finish"),
    [
        ("xyz", {"min_tokens": 50}, "xyz", "stop"),
        ("xyz", {"stop_token_ids": frozenset()}, "xyz", "stop"),
        ("xyz", {"max_tokens": 3}, "xyz", "stop"),
        ("xyz", {"max_tokens": 2}, "xy", "length"),
        ("x+", {"stop_token_ids": frozenset(), "max_tokens": 5, "logit_bias": {EOS: 100.0}}, "xxxxx", "length"),
        ("[x,]{4}", {"stop_token_ids": frozenset([ID[","]]), "logit_bias": {ID[","]: 100.0}}, "xxxx", "stop"),
    ],
)
def test_a_reply_stops_only_where_it_is_valid_and_always_where_the_grammar_ends(
    engine, pattern, fields, expected, finish
):
    [reply] = generate(engine, [ask(regex(pattern), **fields)])
    assert (text(reply), reply.finish) == (expected, finish)


def test_a_grammar_that_fails_fails_its_own_request_alone(engine, alone):
    cornered = ask(regex("x,y"), stop_token_ids=frozenset([ID[","]]))
    # Only after six characters does the parser meet more alternatives than it has room for.
    tangled = ask("start: /[xy]{6}/ (" + " | ".join(f'"{n}" "z"' for n in range(12000)) + ")")
    *failed, other = generate(engine, [ask("start: nowhere"), cornered, tangled, MIXED[1]])
    assert [reply.finish for reply in failed] == [None] * 3
    assert re.match("The grammar cannot be compiled.*nowhere", failed[0].error)
    assert "allows no next token" in failed[1].error
    assert "could not be followed any further" in failed[2].error
    assert other == alone[18]


def test_a_grammar_that_keeps_the_worker_busy_for_too_long_fails(engine, monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=0.3).__next__)
    [reply] = generate(engine, [ask(regex("x{50}"))])
    assert text(reply) == "xxx"
    assert "takes too long" in reply.error


def test_expensive_masks_take_less_than_half_of_the_time_beside_another_request_and_change_no_reply(
    folder, monkeypatch
):
    """On a made-up clock, where a step takes 4 ms and each mask 10."""
    requests = [ask(regex("[xy]{40}"), n=4, temperature=1.0), ask(max_tokens=100, stop_token_ids=())]
    now, ends = [0.0], []
    engine = make_engine(folder, speculative="off", clock=lambda: now[0], **WORDS)
    expected = generate(engine, requests)
    mask, launch = Constraint.mask, engine.generation.runner.launch

    def slow_mask(constraint, generated):
        now[0] += 0.01
        return mask(constraint, generated)

    def slow_launch(step, before):
        now[0] += 0.004
        ends.extend(now[0] for work in step.works if work.request == 1)
        return launch(step, before)

    monkeypatch.setattr(time, "thread_time", lambda: 0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Constraint, "mask", slow_mask)
    monkeypatch.setattr(engine.generation.runner, "launch", slow_launch)
    assert generate(engine, requests) == expected
    assert 1.5 * 100 * 0.004 < ends[-1] < 2 * 100 * 0.004


def test_the_grammars_tokenizer_is_built_before_any_request_and_a_useless_one_fails_only_grammars(folder, monkeypatch):
    sound, useless = make_engine(folder, **WORDS), make_engine(folder, vocabulary=Vocabulary("{}", EOS))
    monkeypatch.delattr("engine.structured.matchers.LLTokenizer")
    assert text(generate(sound, [ask(regex("xyz"))])[0]) == "xyz"
    held, plain = generate(useless, [ask(regex("xyz")), ask(max_tokens=1)])
    assert "tokenizer cannot be used with a grammar" in held.error and plain.finish


def test_choices_that_are_resumed_together_go_on_as_they_would_have(engine, alone):
    prompt, fields = MIXED[0]
    tokens = {choice: alone[choice].tokens[:cut] for choice, cut in [(1, 5), (4, 0), (17, 9)]}
    engine.receive(Submit(0, list(prompt), make_sampling(**fields), resumed=copy.deepcopy(tokens)))
    while engine.busy or engine.compiling:
        with torch.inference_mode():
            for output in engine.step().outputs:
                tokens[output.choice] += output.tokens
    assert tokens == {choice: alone[choice].tokens for choice in tokens}


def test_others_run_while_a_grammar_compiles_and_its_request_can_be_aborted_meanwhile(engine, monkeypatch):
    gate, start = threading.Event(), Matchers.start
    monkeypatch.setattr(Matchers, "start", lambda self, grammar: gate.wait(60) and start(self, grammar))
    held = Sampling(max_tokens=1, n=3, grammar=JSON)
    for message in [Submit(0, [5], held), Submit(1, [5], held), Abort(0), Abort(1, 0)]:
        engine.receive(message)
    assert not engine.busy
    engine.receive(Submit(2, [5], Sampling(max_tokens=1)))
    with torch.inference_mode():
        step = engine.step()
        assert ([output.request for output in step.outputs], step.stats.waiting) == ([2], 1)
        gate.set()
        while not (step := engine.step()).outputs:
            pass
    assert [(output.request, output.choice) for output in step.outputs] == [(1, 1), (1, 2)]
    assert step.stats.waiting == step.stats.used_blocks == 0


@pytest.mark.parametrize("config", [{}, {"model_type": "lfm2", "layer_types": ["conv", "full_attention", "conv"]}])
def test_a_reset_forgets_every_prefix_and_leaves_a_running_sequence_alone(tmp_path, config):
    random_model(tmp_path, **config)
    engine, request = make_engine(tmp_path), (range(100), {"max_tokens": 8})
    cold, warm, _ = one_by_one(engine, [request, request, (range(100, 200), {"max_tokens": 1})])
    assert warm.cached_tokens
    engine.receive(Submit(0, list(range(100)), Sampling(max_tokens=8, temperature=0.0)))
    with torch.inference_mode():
        steps = [engine.step()]
        engine.receive(ResetCache())
        while engine.busy:
            steps.append(engine.step())
    assert steps[1].dropped_blocks == [steps[0].stats.cached_blocks] != [0]
    assert [token for step in steps for output in step.outputs for token in output.tokens] == cold.tokens
    assert engine.stats().cached_blocks == 0
    assert generate(engine, [request])[0].cached_tokens == 0
