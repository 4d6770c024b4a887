"""Qwen3.5's dense models, in which gated delta layers take the place of most attention."""

from engine.kernels.recurrence import Recurrence
from engine.models.families import llama
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.layers.recurrent import GatedDelta
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = llama.NAMES | {
    "attention_gate": "self_attn.q_proj",
    "state_query": "linear_attn.in_proj_qkv",
    "state_key": "linear_attn.in_proj_qkv",
    "state_value": "linear_attn.in_proj_qkv",
    "state_gate": "linear_attn.in_proj_z",
    "strengths": "linear_attn.in_proj_b",
    "steps": "linear_attn.in_proj_a",
    "taps": "linear_attn.conv1d",
    "rates": "linear_attn.A_log",
    "step_bias": "linear_attn.dt_bias",
    "state_norm": "linear_attn.norm",
    "state_output": "linear_attn.out_proj",
}
LAYER_TYPES = {"linear_attention": "gated delta layers"}


def layers(model: ModelConfig, mlps: list[DenseMlp | Experts]) -> list[Layer]:
    text, bias = model.text, model.text.attention_bias
    heads = text.linear_num_key_heads, text.linear_num_value_heads
    sizes = text.linear_key_head_dim, text.linear_value_head_dim
    delta = GatedDelta(Recurrence(True, *heads, *sizes, text.linear_conv_kernel_dim, sizes[1]), text.rms_norm_eps)
    own = {"input_bias": bias, "output_bias": bias, "head_norms": True, "gated": True}
    mixers = [delta if kind in LAYER_TYPES else model.attention(kind, True, **own) for kind in model.layer_types]
    return list(map(Layer, mixers, mlps))


def describe(model: ModelConfig) -> ModelSpec:
    own = layers(model, [model.dense(model.text.hidden_act)] * len(model.layer_types))
    interleaved = (NAMES["query"],)
    return model.spec(own, names=NAMES, interleaved=interleaved, norm_eps=model.text.rms_norm_eps, norm_offset=1.0)


FAMILY = Family(("qwen3_5_text",), describe, windows=False, layer_types=LAYER_TYPES)
