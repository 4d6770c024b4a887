"""Qwen3.5's dense models, in which gated delta layers take the place of most attention."""

from typing import Any

from engine.kernels.recurrence import Recurrence
from engine.models.draft_head_spec import HEAD_ROLES, with_draft_head, with_gguf_head
from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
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
GGUF_NAMES = {
    "attention_gate": "attn_q",
    "state_query": "attn_qkv",
    "state_key": "attn_qkv",
    "state_value": "attn_qkv",
    "state_gate": "attn_gate",
    "strengths": "ssm_beta",
    "steps": "ssm_alpha",
    "mlp_norm": "post_attention_norm",
}
_HEAD_NAMES = dict(zip(HEAD_ROLES, ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), strict=True))
WIDE_ROLES, NARROW_ROLES = ("state_query", "state_key", "state_value", "state_gate"), ("strengths", "steps")
LAYER_TYPES = {"linear_attention": GatedDelta.label}


def spec(
    model: ModelConfig, mlps: list[DenseMlp | Experts], names: dict[str, str], *interleaved: str, **fields: Any
) -> ModelSpec:
    """Also of its relatives, which differ in their MLPs and their names."""
    model.require("hidden_act", "silu", "swish")
    text, bias = model.text, model.text.attention_bias
    heads = text.linear_num_key_heads, text.linear_num_value_heads
    sizes = text.linear_key_head_dim, text.linear_value_head_dim
    delta = GatedDelta(Recurrence(True, *heads, *sizes, text.linear_conv_kernel_dim, sizes[1]), text.rms_norm_eps)
    own = {"input_bias": bias, "output_bias": bias, "head_norms": True, "gated": True}
    mixers = [delta if kind in LAYER_TYPES else model.attention(kind, True, **own) for kind in model.layer_types]
    fields |= {"names": names, "interleaved": (names["query"], *interleaved)}
    plain = model.spec(map(Layer, mixers, mlps), norm_eps=text.rms_norm_eps, norm_offset=1.0, **fields)
    return with_draft_head(plain, _HEAD_NAMES, "mtp.", "mtp.layers.0.", bool(getattr(text, "mtp_num_hidden_layers", 0)))


def describe(model: ModelConfig) -> ModelSpec:
    return spec(model, [model.dense(model.text.hidden_act)] * len(model.layer_types), NAMES)


def gguf_layers(file: GgufConfig, tiled: bool) -> list[Layer]:
    """The tensors show which layers are recurrent. RoPE's sections differ only in images."""
    file.pass_over("attention.recurrent_layers", "full_attention_interval", "rope.dimension_sections")
    delta, own = GatedDelta(file.recurrence(True, tiled), file.norm_eps, log_rates=False), []
    for index in file.layers:
        recurrent = file.has(index, "ssm_a")
        if not recurrent and file.has(index, "attn_qkv.weight"):
            raise file.refusal("its gated queries are fused with its keys and values. Convert it without --fuse-qkv")
        own.append(Layer(delta if recurrent else file.attention(index, head_norms=True, gated=True), file.mlp(index)))
    return own


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """Its norms are stored with the 1 added, and its value heads reordered."""
    names = GGUF_NAMES | file.fused("attn_qkv_gate", *WIDE_ROLES) | file.fused("ssm_beta_alpha", *NARROW_ROLES)
    return with_gguf_head(file, file.spec(gguf_layers(file, tiled=True), names, interleaved=("attn_q",)))


FAMILY = Family(
    ("qwen3_5_text",),
    describe,
    windows=False,
    layer_types=LAYER_TYPES,
    gguf={"qwen35": describe_gguf},
    names=NAMES,
    interleaved=(NAMES["query"],),
)
