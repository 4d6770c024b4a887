"""RoPE's frequencies, and families that turn neighbouring dimensions together."""

import pytest
import torch
from msgspec.structs import replace
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from config.errors import StartupError
from engine.models.checkpoints.paired_rows import halves_order
from engine.models.layers.attention import Attention
from engine.models.reading import read_spec
from engine.models.rope import frequencies
from engine.models.rope_spec import Rope
from tests.engine.families import rope
from tests.engine.gguf_files import error_of
from tests.engine.harness import random_model

ORIGINAL = {"original_max_position_embeddings": 3000}
FACTORS = {"short_factor": [1 + pair / 37 for pair in range(64)], "long_factor": [1 + pair / 3 for pair in range(64)]}
SCALINGS = {
    "linear": rope("linear", factor=3.0),
    "proportional": rope("proportional", factor=3.0, partial_rotary_factor=0.25),
    "llama3": rope("llama3", factor=7.0, low_freq_factor=1.5, high_freq_factor=40.0, **ORIGINAL),
    "yarn": rope("yarn", factor=3.3, **ORIGINAL),
    "yarn, unrounded": rope("yarn", factor=40.0, truncate=False, mscale=0.7, mscale_all_dim=0.9, **ORIGINAL),
    "yarn, abrupt": rope("yarn", factor=32.0, beta_fast=1.0, beta_slow=1.0, attention_factor=1.2, **ORIGINAL),
    "longrope": rope("longrope", **FACTORS, **ORIGINAL),
}


def saved_config(folder, scaling):
    config = AutoConfig.for_model("llama", num_hidden_layers=1, max_position_embeddings=9000, **scaling)
    config.save_pretrained(folder)
    return config


@pytest.mark.parametrize("context", [3000, 3001])
@pytest.mark.parametrize("name", SCALINGS)
def test_a_configs_frequencies_are_those_of_transformers_bit_for_bit(tmp_path, name, context):
    config = saved_config(tmp_path, SCALINGS[name])
    expected, expected_magnitude = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, seq_len=context)
    [described] = read_spec(tmp_path).ropes
    values, magnitude = frequencies(described, None, context)
    assert torch.equal(values, expected)
    assert magnitude == expected_magnitude


def test_faulty_parameters_are_refused_from_the_config(tmp_path):
    saved_config(tmp_path, rope("longrope", **FACTORS | {"long_factor": [1.0, 2.0]}, **ORIGINAL))
    with pytest.raises(StartupError, match=r"longrope RoPE parameters are faulty .*64 values"):
        read_spec(tmp_path)


@pytest.mark.parametrize(
    ("family", "config"), [("helium", {"hidden_size": 72, "attention_bias": True}), ("ernie4_5", {"use_bias": True})]
)
def test_a_family_that_pairs_neighbours_matches_transformers_from_safetensors(tmp_path, family, config):
    def unpaired(spec, _):
        mixer = spec.layers[0].mixer
        layer = replace(spec.layers[0], mixer=replace(mixer, rope=replace(mixer.rope, paired=False)))
        return replace(spec, layers=(layer,))

    oracle = random_model(tmp_path, family, num_hidden_layers=1, **config)
    assert read_spec(tmp_path).generic is None
    assert error_of(tmp_path, oracle, 30) < 0.002
    assert error_of(tmp_path, oracle, 30, fit=unpaired) > 0.1


def test_only_the_rotated_rows_of_queries_and_keys_are_reordered():
    attention = Attention(heads=2, kv_heads=1, head_size=6, rope=Rope(1e4, dims=4, paired=True))
    fused = halves_order(attention, {"key": 6, "value": 6})
    assert fused.tolist() == [0, 2, 1, 3, 4, 5, *range(6, 12)]
    in_turns = halves_order(attention, {"query": 12, "attention_gate": 12}, interleaved=True)
    assert in_turns.tolist() == [0, 2, 1, 3, 4, 5, *range(6, 12), 12, 14, 13, 15, 16, 17, *range(18, 24)]
