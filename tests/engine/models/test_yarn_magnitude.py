"""YaRN's factor on cosines and sines, where a config or a GGUF states it."""

import math

import pytest

from config.errors import StartupError
from engine.models.reading import read_spec
from tests.engine.families import edit_config, rope
from tests.engine.gguf_files import error_of, gguf_model
from tests.engine.harness import random_model

CLOSE, USUAL = 0.002, 1 + 0.1 * math.log(4)


def yarn(**more):
    return rope("yarn", factor=4.0, original_max_position_embeddings=256, **more)


@pytest.mark.parametrize(
    ("stated", "more", "magnitude"),
    [
        (1.4, {}, 1.4),
        (1.0, {}, 1.0),
        (0.8782488562869419, {}, 1.0),  # as DeepSeek-R1-0528-Qwen3-8B has it
        (1.25, {"qwen3.rope.scaling.yarn_ext_factor": 1.0}, 1.25 * USUAL),
    ],
)
def test_a_ggufs_yarn_attn_factor_is_applied(tmp_path, stated, more, magnitude):
    metadata, config = {"qwen3.rope.scaling.yarn_attn_factor": stated} | more, yarn(attention_factor=magnitude)
    file, oracle = gguf_model(tmp_path / "model.gguf", "qwen3", "F32", metadata, num_hidden_layers=1, **config)
    assert error_of(file, oracle, 30) < CLOSE


def test_it_is_applied_beside_deepseeks_factor_on_the_whole_score(tmp_path):
    metadata = {"deepseek2.rope.scaling.yarn_attn_factor": 1.4}
    config = yarn(attention_factor=1.4, mscale=1.0, mscale_all_dim=1.0)
    assert error_of(*gguf_model(tmp_path / "model.gguf", "deepseek_v3", "F32", metadata, **config), 30) < CLOSE


@pytest.mark.parametrize("family", ["qwen3", "olmo2"], ids=["tuned", "generic"])
def test_a_configs_attn_factor_multiplies_the_usual_magnitude(tmp_path, family):
    oracle = random_model(tmp_path, family, num_hidden_layers=1, **yarn(attention_factor=0.75 * USUAL))
    edit_config(tmp_path, lambda config: config | yarn(attn_factor=0.75))
    assert error_of(tmp_path, oracle, 30) < CLOSE


def test_a_base_for_sliding_layers_is_not_dropped_by_a_family_that_has_none(tmp_path):
    file, _ = gguf_model(tmp_path / "model.gguf", "gemma2", "F32", {"gemma2.rope.freq_base_swa": 123.0})
    with pytest.raises(StartupError, match=r"freq_base_swa is 123"):
        read_spec(file)
