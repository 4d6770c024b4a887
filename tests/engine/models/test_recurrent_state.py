"""A small model with recurrent layers, under each setting that changes how its state is kept or computed."""

import random

import pytest
import torch

from tests.engine.families import SETTINGS, check_against_transformers, eight_requests, family_model
from tests.engine.harness import (
    VOCABULARY,
    engine_with_blocks,
    generate,
    make_engine,
    one_by_one,
    oracle_logprobs,
    worst_error,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recurrent")


@pytest.fixture(scope="module")
def oracle(folder):
    return family_model(folder, "qwen3_5")


def requests():
    return [(prompt, fields | {"max_tokens": 36}) for prompt, fields in eight_requests()[::3]]


@pytest.mark.parametrize("setting", [{"kernels": "reference"}, {"attention": "gather"}], ids=str)
def test_the_other_kernels_match_transformers_from_a_snapshot_too(folder, oracle, setting):
    engine = make_engine(folder, kv_cache_budget="32MiB", threads=1, **SETTINGS | setting)
    for cached, asked in ([0, 0, 0], requests()), ([64], requests()[2:]):
        replies = generate(engine, asked)
        assert [reply.cached_tokens for reply in replies] == cached
        assert all(worst_error(oracle, prompt, r) < 0.002 for (prompt, _), r in zip(asked, replies, strict=True))
    assert 0 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens


@pytest.mark.parametrize(
    ("setting", "loss"),
    [({"quantization": "int8"}, 0.25), ({"quantization": "int4"}, 0.8), ({"kv_cache_dtype": "int8"}, 0.01)],
    ids=str,
)
def test_narrow_weights_and_keys_give_one_answer_through_preemptions(folder, oracle, setting, loss):
    settings = SETTINGS | setting
    alone = make_engine(folder, **settings | {"speculative": "off"})
    expected = one_by_one(alone, requests())
    forked = [(prompt, fields | {"n": 2}) for prompt, fields in requests()]
    tight = engine_with_blocks(folder, 3 * make_engine(folder, **settings).plan.layout.least_blocks, **settings)
    assert generate(tight, forked)[::2] == expected
    assert tight.stats().preemptions
    # A random recurrence magnifies any noise at a few positions, in transformers too, so this takes the median.
    prompt = requests()[2][0]
    (reply,) = generate(alone, [(prompt, {"max_tokens": 1, "prompt_logprobs": 0})])
    exact = oracle_logprobs(oracle, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert 0.0001 < (torch.tensor([each.value for each in reply.prompt_logprobs]) - exact).abs().median() < loss


def test_a_recurrent_draft_model_keeps_its_state_through_snapshots(folder, oracle):
    """It is the model itself, so one wrong draft would show a wrong state."""
    engine = make_engine(folder, speculative=str(folder), kv_cache_budget="32MiB", **SETTINGS)
    prompt = random.Random(0).choices(range(VOCABULARY), k=29)
    for cached in 0, 64:
        (reply,) = generate(engine, [(prompt, {"max_tokens": 41, "logprobs": 1})])
        assert reply.cached_tokens == cached and worst_error(oracle, prompt, reply) < 0.002
        prompt = [*prompt, *reply.tokens, 5, 6]
    assert engine.stats().accepted_draft_tokens == engine.stats().draft_tokens == 60


def test_a_recurrent_draft_model_of_another_shape_is_partly_refused(folder, oracle, tmp_path):
    family_model(tmp_path, "qwen3_5", seed=1, linear_value_head_dim=8)
    check_against_transformers(make_engine(folder, speculative=str(tmp_path), **SETTINGS), oracle, eight_requests())
