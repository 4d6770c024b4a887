"""Quantized weights and the int8 cache, through the whole engine."""

import copy

import pytest
import torch

from config.errors import StartupError
from tests.engine.harness import (
    engine_with_blocks,
    generate,
    make_engine,
    one_by_one,
    oracle_logprobs,
    random_model,
    worst_error,
)
from tests.engine.models.requests import PROMPT, REQUESTS

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 1024, "num_hidden_layers": 2}
PRECISIONS = [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("llama", "olmo2")}
    return {family: (folder, random_model(folder, family, **WIDE)) for family, folder in folders.items()}


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize(("settings", "tolerance"), [(PRECISIONS[0], 0.2), (PRECISIONS[2], 0.1)])
def test_logprobs_move_a_little_on_both_paths(models, family, settings, tolerance):
    folder, oracle = models[family]
    [reply] = generate(
        make_engine(folder, **settings), [(PROMPT, {"max_tokens": 8, "logprobs": 0, "prompt_logprobs": 0})]
    )
    assert tolerance / 50 < worst_error(oracle, PROMPT, reply) < tolerance


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_int4_loses_about_as_much_as_plain_rounding_in_groups_of_32(models, family):
    (folder, oracle), prompt = models[family], [(i * i) % 1000 for i in range(400)]
    rounded = copy.deepcopy(oracle)
    for groups in (p.data.view(-1, 32) for p in rounded.model.layers.parameters() if p.dim() == 2):
        low, high = groups.aminmax(dim=1, keepdim=True)
        groups.copy_(((groups - low) / (high - low) * 15).round() / 15 * (high - low) + low)
    exact, plain = (oracle_logprobs(model, prompt)[range(399), prompt[1:]] for model in (oracle, rounded))
    [reply] = generate(make_engine(folder, quantization="int4"), [(prompt, {"max_tokens": 0, "prompt_logprobs": 0})])
    ours = torch.tensor([logprob.value for logprob in reply.prompt_logprobs])
    assert (ours - exact).norm() / (plain - exact).norm() == pytest.approx(0.9, abs=0.2)


@pytest.mark.parametrize("settings", [*PRECISIONS, {"quantization": "int4", "kv_cache_dtype": "int8"}])
def test_load_changes_no_bit_at_any_precision(models, settings):
    folder, _ = models["llama"]
    alone = one_by_one(make_engine(folder, speculative="off", threads=1, **settings), REQUESTS)
    engine = engine_with_blocks(folder, 5, max_num_batched_tokens=19, speculative_tokens=3, **settings)
    assert generate(engine, REQUESTS) == alone
    assert engine.stats().preemptions
    assert engine.stats().accepted_draft_tokens


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_plan_knows_what_the_weights_take(models, family, quantization):
    engine = make_engine(models[family][0], quantization=quantization)
    assert engine.plan.parts[0].bytes == pytest.approx(engine.backend.arena.used_bytes, rel=0.02)


def test_int4_keeps_the_most_sensitive_matrices_of_a_deep_model_in_int8(models, tmp_path):
    random_model(tmp_path, **WIDE | {"num_hidden_layers": 16})
    shallow, deep = (make_engine(folder, quantization="int4") for folder in (models["llama"][0], tmp_path))
    assert deep.plan.parts[0].bytes == pytest.approx(deep.backend.arena.used_bytes, rel=0.02)
    vocabulary = 2 * (1024 * 256 + 4 * (1024 + 256))
    layer = (shallow.backend.arena.used_bytes - vocabulary) // 2
    # Three down matrices and one of gate and up, each at 8 bits for 4.5.
    assert deep.backend.arena.used_bytes == vocabulary + 16 * layer + 5 * 256 * 512 * 7 // 16


def test_an_int8_block_holds_a_byte_for_each_value_and_a_scale_for_each_head(models):
    plan = make_engine(models["llama"][0], kv_cache_dtype="int8").plan
    assert plan.layout.block_bytes == 17408  # 2 layers, 2 heads, 32 tokens, keys and values, 64 + 4 bytes


def test_the_reference_back_end_refuses_quantized_weights_by_name(models):
    with pytest.raises(StartupError, match="quantization is int4, which the reference back end lacks"):
        make_engine(models["llama"][0], quantization="int4", kernels="reference")
