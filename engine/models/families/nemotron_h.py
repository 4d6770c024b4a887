"""Nemotron-H and Nemotron 3. A layer is just one of Mamba-2, attention without positions, an MLP and experts."""

from engine.kernels.interface import Routing
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.layers.recurrent import Mamba2, mamba_names, mamba_shape
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec, Stems

NAMES = mamba_names("mixer") | {
    "mixer_norm": "norm",
    "query": "mixer.q_proj",
    "key": "mixer.k_proj",
    "value": "mixer.v_proj",
    "attention_output": "mixer.o_proj",
    "mlp_norm": "norm",
    "up": "mixer.up_proj",
    "down": "mixer.down_proj",
    "router": "mixer.gate",
    "choice_bias": "mixer.gate.e_score_correction_bias",
    "expert_up": "mixer.experts.{}.up_proj",
    "expert_down": "mixer.experts.{}.down_proj",
    "shared_up": "mixer.shared_experts.up_proj",
    "shared_down": "mixer.shared_experts.down_proj",
    "to_latent": "mixer.fc1_latent_proj",
    "from_latent": "mixer.fc2_latent_proj",
    "final_norm": "norm_f",
}
OTHER_NAMES = (
    {"expert_up": "mixer.experts.up_proj", "expert_down": "mixer.experts.down_proj"},
    {"expert_up": "mixer.switch_mlp.fc1", "expert_down": "mixer.switch_mlp.fc2"},
)
LAYER_TYPES = {"linear_attention": Mamba2.label, "mlp": "layers without attention", "moe": "layers without attention"}
_EPS = 1e-20


def describe(model: ModelConfig) -> ModelSpec:
    layers, stems = [_layer(model, kind) for kind in model.layer_types], Stems(embeddings="embeddings")
    return model.spec(layers, names=NAMES, other_names=OTHER_NAMES, stems=stems, norm_eps=model.text.layer_norm_epsilon)


def _layer(model: ModelConfig, kind: str) -> Layer:
    text = model.text
    if kind == "full_attention":
        return Layer(model.unrotated(kind), None)
    if kind == "linear_attention":
        model.require("mamba_hidden_act", "silu", "swish")
        sizes = text.n_groups, text.mamba_num_heads, text.ssm_state_size, text.mamba_head_dim, text.conv_kernel
        shape = mamba_shape(*sizes, limits=text.time_step_limit)
        return Layer(Mamba2(shape, text.layer_norm_epsilon, text.use_bias, text.use_conv_bias), None)
    model.require("mlp_hidden_act", "relu2")
    if kind == "mlp":
        return Layer(None, DenseMlp(text.intermediate_size, "relu2", text.mlp_bias))
    choice = text.n_routed_experts, text.num_experts_per_tok
    weighing = {"normalize": text.norm_topk_prob, "eps": _EPS, "scale": float(text.routed_scaling_factor)}
    routing = Routing(*choice, "sigmoid", text.n_group, text.topk_group, **weighing)
    shared = DenseMlp(text.moe_shared_expert_intermediate_size, "relu2", text.mlp_bias)
    expert = DenseMlp(text.moe_intermediate_size, "relu2")
    return Layer(None, Experts(expert, routing, choice_bias=True, shared=shared, latent=text.moe_latent_size))


def describe_gguf(file: GgufConfig) -> ModelSpec:
    file.pass_over("attention.head_count_kv", "expert_", "moe_", "ssm.")  # which a file has even without such layers
    return file.spec([_gguf_layer(file, index) for index in file.layers], {"mlp_norm": "attn_norm"})


def _gguf_layer(file: GgufConfig, index: int) -> Layer:
    if file.has(index, "ssm_in.weight"):
        return Layer(file.mamba(index), None)
    if file.has(index, "attn_output.weight"):
        return Layer(file.unrotated(index), None)
    if file.has(index, "ffn_gate_inp.weight"):
        return Layer(None, file.experts(index, "sigmoid", "relu2", normalize=False, eps=_EPS))
    # Beside experts, or where the converter supposes that there are some, it gives this size as 0.
    return Layer(None, DenseMlp(file.rows(index, "ffn_up.weight"), "relu2", file.has(index, "ffn_up.bias")))


_GGUF = {"nemotron_h": describe_gguf, "nemotron_h_moe": describe_gguf}
FAMILY = Family(("nemotron_h",), describe, windows=False, layer_types=LAYER_TYPES, gguf=_GGUF, names=NAMES)
