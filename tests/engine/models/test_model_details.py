"""The ways in which real checkpoints differ from one another, each against transformers."""

import json
import shutil
import subprocess
import sys

import msgspec
import pytest
import torch
from structlog.testing import capture_logs
from transformers import AutoConfig

from engine.messages import GeneratorModel, Start
from engine.models.reading import read_spec
from server.startup.hub import fetch_model
from server.startup.tokenizer_files import load_tokenizer
from tests.e2e.live import MODEL, OCTAVO, clean_environment
from tests.engine.families import (
    DEEPSEEK_V3,
    DENSE_GRANITE,
    FULL,
    GATED_DELTA,
    GEMMA,
    GEMMA3_ROPES,
    GEMMA_4,
    GEMMA_4_EXPERTS,
    GRANITE_4,
    LFM2,
    LFM2_MOE,
    MOE,
    NEMOTRON,
    SLIDING,
    edit_config,
    edit_weights,
    family_model,
    long_rope,
    rope,
)
from tests.engine.harness import generate, load_oracle, make_engine, random_model, worst_error

PROMPT = [(7 * i) % 200 for i in range(90)]
SCORED = {"max_tokens": 4, "logprobs": 2, "prompt_logprobs": 2}
NARROW = {"hidden_size": 48, "head_dim": 12}  # for families whose head size follows from the hidden size


def error(folder, oracle, prompt=PROMPT, **settings):
    [reply] = generate(make_engine(folder, **{"max_num_batched_tokens": 64} | settings), [(prompt, SCORED)])
    return worst_error(oracle, prompt, reply)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"head_dim": 2, "hidden_size": 7, "num_attention_heads": 1, "num_key_value_heads": 1}),
        ("llama", {"head_dim": 256, "num_key_value_heads": 1, "tie_word_embeddings": True}),
        ("llama", {"sliding_window": 8}),  # which Llama's code ignores
        ("llama", rope("linear", factor=3.0)),
        ("llama", rope("dynamic", factor=3.0)),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 1}),
        ("ministral", {"sliding_window": 8, "layer_types": [FULL, SLIDING, SLIDING]}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
        ("lfm2", LFM2 | {"conv_L_cache": 5, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": False}),
        ("lfm2", LFM2 | {"block_ffn_dim_multiplier": 1.5, "layer_types": ["conv"] * 4}),
        ("qwen3_moe", MOE | {"decoder_sparse_step": 2, "mlp_only_layers": [], "hidden_act": "gelu_pytorch_tanh"}),
        ("qwen3_moe", MOE | {"use_sliding_window": True, "sliding_window": 8, "num_experts_per_tok": 5}),
        ("qwen3_5_text", GATED_DELTA | {"linear_conv_kernel_dim": 16, "linear_num_value_heads": 2}),
        ("lfm2_moe", LFM2_MOE | {"use_expert_bias": False, "norm_topk_prob": False, "num_dense_layers": 0}),
        ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "-M-*M-", "n_groups": 1, "sliding_window": 8}),
        ("granitemoehybrid", GRANITE_4 | DENSE_GRANITE | {"layer_types": ["mamba"] * 3}),
        ("llama", rope("proportional", partial_rotary_factor=0.5, factor=2.0)),
        ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0}),
        ("llama", {"head_dim": 512}),
        ("deepseek_v3", DEEPSEEK_V3 | rope("yarn", factor=4.0, original_max_position_embeddings=64)),
        ("deepseek_v3", DEEPSEEK_V3 | rope("yarn", factor=4.0, mscale=0.9, mscale_all_dim=0.6)),
        ("gemma4_text", GEMMA_4 | GEMMA_4_EXPERTS | {"rope_parameters": GEMMA3_ROPES}),
    ],
)
def test_a_tuned_variant_matches_transformers(tmp_path, model_type, config):
    oracle = random_model(tmp_path, model_type, **config)
    assert read_spec(tmp_path).generic is None
    assert error(tmp_path, oracle) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt_neox", NARROW | {"num_key_value_heads": 4}),
        ("opt", NARROW | {"num_key_value_heads": 4, "ffn_dim": 30, "word_embed_proj_dim": 20}),
        ("olmoe", {"num_experts": 3, "num_experts_per_tok": 2} | NARROW),
        ("cohere", NARROW),
        # transformers never takes PhiMoE's long factors, so here they equal the short ones and only the scale differs.
        ("phimoe", NARROW | long_rope(6, (0.5, 0.5), short_mscale=1.1, long_mscale=1.4) | {"num_local_experts": 3}),
        ("smollm3", {"no_rope_layer_interval": 2, "hidden_act": "relu"}),
    ],
)
def test_further_decoders_match_transformers_on_the_generic_path(tmp_path, model_type, config):
    assert error(tmp_path, random_model(tmp_path, model_type, **config)) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("llama", {"hidden_act": "relu"}, "lacks the activation 'relu'"),
        ("mixtral", {"num_local_experts": 3, "hidden_act": "relu"}, "lacks the activation 'relu'"),
        ("qwen3_moe", MOE | {"hidden_act": "relu"}, "lacks the activation 'relu'"),
        (
            "granitemoehybrid",
            GRANITE_4 | {"layer_types": ["attention"] * 3, "hidden_act": "relu"},
            "lacks the activation",
        ),
    ],
)
def test_a_feature_that_the_tuned_decoder_lacks_takes_the_generic_path_and_says_so(
    tmp_path, model_type, config, reason
):
    oracle = random_model(tmp_path, model_type, **config)
    with capture_logs() as events:
        assert error(tmp_path, oracle) < 1e-3
    [slower] = [event for event in events if event["event"] == "slower_path"]
    assert reason in slower["message"]


@pytest.mark.parametrize("family", ["gemma3", "lfm2", "vaultgemma", "qwen3_moe", "qwen2_moe", "qwen3_5"])
def test_a_bfloat16_checkpoint_runs_in_its_own_dtype_or_widened(tmp_path, family):
    oracle = family_model(tmp_path, family, dtype=torch.bfloat16)
    assert error(tmp_path, oracle) > 1e-3  # test_default_dtype.py has the upper bound
    assert error(tmp_path, oracle, dtype="float32") < 1e-3


@pytest.mark.parametrize(
    "family",
    [
        *("gemma3", "lfm2", "vaultgemma", "qwen2_moe", "qwen3_next", "nemotron_h_latent", "granite_4", "gemma2"),
        *("gemma4", "gemma4_experts", "gpt_oss", "deepseek_v3", "glm4_moe_lite"),
    ],
)
def test_the_reference_back_end_runs_both_paths(tmp_path, family):
    assert error(tmp_path, family_model(tmp_path, family), kernels="reference") < 1e-3


@pytest.mark.parametrize("activation", ["silu", "relu"], ids=["tuned", "generic"])
def test_long_rope_takes_its_factors_from_the_context_and_not_from_the_text(tmp_path, activation):
    config = NARROW | long_rope(3, partial_rotary_factor=0.5) | {"hidden_act": activation}
    oracle = random_model(tmp_path, "phi3", **config)
    with capture_logs() as events:
        assert error(tmp_path, oracle, PROMPT[:50], max_model_len=64) < 1e-3
        # transformers takes the long factors for all of this text. Our first chunk alone would get the short ones.
        assert error(tmp_path, oracle) < 1e-3
        assert error(tmp_path, oracle, PROMPT[:50], max_model_len=65) > 0.05
    assert [event["factors"] for event in events if event["event"] == "long_rope_chosen"] == ["short", "long", "long"]


def test_yarn_added_to_a_config_extends_the_context(tmp_path):
    oracle = random_model(tmp_path, "qwen2", max_position_embeddings=64)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_config(
        tmp_path, lambda config: config | {"rope_parameters": None, "rope_theta": 900.0, "rope_scaling": scaling}
    )
    assert read_spec(tmp_path).context == 256
    assert error(tmp_path, load_oracle(tmp_path)) < 1e-3 < error(tmp_path, oracle)


@pytest.mark.parametrize(
    ("family", "outer", "prefix", "head"),
    [
        ("gemma3", "gemma3", "language_model.model.", None),
        ("gemma3", "gemma3", "model.language_model.", None),
        ("mistral", "mistral3", "language_model.model.", "language_model.lm_head.weight"),
        ("qwen3_5", "qwen3_5", "model.language_model.", "lm_head.weight"),
        ("qwen3_5_moe", "qwen3_5_moe", "model.language_model.", "lm_head.weight"),
        ("gemma4", "gemma4", "model.language_model.", None),
        ("gemma4_unified", "gemma4_unified", "model.language_model.", None),
        ("deepseek_v3", "kimi_k25", "language_model.model.", "language_model.lm_head.weight"),
        ("olmo2", "llava", "language_model.model.", "language_model.lm_head.weight"),
        ("olmo2", "llava", "model.language_model.", "lm_head.weight"),
    ],
)
def test_the_text_model_inside_a_multimodal_checkpoint_is_served(tmp_path, family, outer, prefix, head):
    oracle = family_model(tmp_path, family)
    edit_config(tmp_path, lambda text: {"model_type": outer, "text_config": text})

    def nest(weights):
        weights = {name.replace("language_model.", ""): tensor for name, tensor in weights.items()}
        renamed = {head if "lm_head" in name else prefix + name[6:]: tensor for name, tensor in weights.items()}
        return renamed | {"vision_tower.layers.0.input_layernorm.weight": torch.zeros(3)}

    edit_weights(tmp_path, nest)
    assert error(tmp_path, oracle) < 1e-3


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_5_moe", "mixtral", "lfm2_moe", "nemotron_h", "granite_4", "deepseek_v3"]
)
def test_experts_may_be_stacked_under_the_names_of_transformers_parameters(tmp_path, family):
    oracle = family_model(tmp_path, family)
    edit_weights(tmp_path, lambda _: {name: tensor.clone() for name, tensor in oracle.state_dict().items()})
    assert error(tmp_path, oracle) < 1e-3


def test_kimi_k2_is_read_as_deepseek_v3_and_needs_none_of_its_own_code(tmp_path):
    oracle = family_model(tmp_path, "deepseek_v3")
    classes = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    classes["AutoModelForCausalLM"] = "modeling_deepseek.DeepseekV3ForCausalLM"
    edit_config(tmp_path, lambda config: config | {"model_type": "kimi_k2", "auto_map": classes})
    assert read_spec(tmp_path, trust=True) == read_spec(tmp_path)
    assert error(tmp_path, oracle) < 1e-3


@pytest.mark.parametrize("family", ["gemma4", "gemma4_experts", "gpt_oss", "deepseek_v3"])
def test_a_spec_reaches_the_worker_whole(tmp_path, family):
    family_model(tmp_path, family)
    spec = read_spec(tmp_path)
    assert msgspec.json.decode(msgspec.json.encode(spec), type=type(spec)) == spec


def test_nemotron_is_read_with_its_first_config_and_names(tmp_path):
    oracle = family_model(tmp_path, "nemotron_h")
    older = {"hybrid_override_pattern": "ME*-ME", "time_step_limit": [0.0, float("inf")], "attention_head_dim": 18}
    older["auto_map"] = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    edit_config(tmp_path, lambda config: {key: each for key, each in config.items() if "block_type" not in key} | older)
    edit_weights(tmp_path, lambda weights: {key.replace("model.", "backbone."): each for key, each in weights.items()})
    spec = read_spec(tmp_path)
    assert msgspec.json.decode(msgspec.json.encode(spec), type=type(spec)) == spec
    assert error(tmp_path, oracle) < 1e-3


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_checkpoint_of_the_bare_body_is_served_with_its_tied_head(tmp_path, family):
    oracle = family_model(tmp_path, family)
    edit_weights(tmp_path, lambda weights: {name.partition(".")[2]: tensor for name, tensor in weights.items()})
    assert error(tmp_path, oracle) < 1e-3


@pytest.mark.parametrize("family", ["mistral", "olmo2"])
def test_a_stored_head_wins_over_a_config_that_ties_it(tmp_path, family):
    oracle = family_model(tmp_path, family)
    edit_config(tmp_path, lambda config: config | {"tie_word_embeddings": True})
    assert error(tmp_path, oracle) < 1e-3


def test_a_chat_template_kept_with_the_processor_is_found(tmp_path):
    shutil.copy(fetch_model(MODEL, weights=False) / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert load_tokenizer(tmp_path).pretrained.chat_template == "{{ messages }}"


def test_the_worker_loads_a_tuned_model_without_importing_transformers_or_triton(tmp_path):
    family_model(tmp_path, "lfm2", **rope("yarn", factor=4.0, original_max_position_embeddings=256))
    start = msgspec.json.encode(Start({}, GeneratorModel(read_spec(tmp_path), str(tmp_path), 100)))
    code = (
        "import sys, msgspec; from engine.worker import Engine, Settings, Start;"
        "Engine(Settings(paged_slab_blocks='7'), msgspec.json.decode(sys.stdin.read(), type=Start));"
        "sys.exit('transformers' in sys.modules or 'triton' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", code], input=start, env=clean_environment()).returncode == 0


def test_a_generic_draft_model_serves_a_tuned_target(tmp_path):
    oracle = family_model(tmp_path / "target", "lfm2")
    family_model(tmp_path / "draft", "vaultgemma")
    engine = make_engine(tmp_path / "target", speculative=str(tmp_path / "draft"), speculative_tokens=3)
    [reply] = generate(engine, [(PROMPT, SCORED | {"max_tokens": 48, "logit_bias": {11: 15.0, 12: 15.0}})])
    assert 0 < engine.stats().accepted_draft_tokens < engine.stats().draft_tokens
    assert worst_error(oracle, PROMPT, reply) < 1e-3


def test_the_plan_of_a_generic_model_needs_no_weights(tmp_path):
    AutoConfig.for_model("gpt2", n_layer=6).save_pretrained(tmp_path)  # distilgpt2's shape
    command = [*OCTAVO, "plan", tmp_path, "--json"]
    result = subprocess.run(command, env=clean_environment(), cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["parts"]["weights"] == 4 * 81_912_576
