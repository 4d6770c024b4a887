"""Qwen3-Next, which is Qwen3.5's mixture with a gated delta layer's inputs fused, key head by key head."""

from engine.models.draft_head_spec import with_gguf_head
from engine.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from engine.models.families.qwen3_5 import NARROW_ROLES, WIDE_ROLES
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import ModelSpec

_WIDE, _NARROW = "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"
NAMES = qwen3_5_moe.NAMES | dict.fromkeys(WIDE_ROLES, _WIDE) | dict.fromkeys(NARROW_ROLES, _NARROW)


def describe(model: ModelConfig) -> ModelSpec:
    mlps = qwen3_moe.mlps(model, qwen3_5_moe.experts(model, model.text.norm_topk_prob))
    return qwen3_5.spec(model, mlps, NAMES, _WIDE, _NARROW, other_names=qwen3_moe.STACKS)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """Older files keep the wide matrix as it is in safetensors, and newer ones take it apart."""
    names = qwen3_5.GGUF_NAMES | file.fused("ssm_in", *WIDE_ROLES) | dict.fromkeys(NARROW_ROLES, "ssm_ba")
    spec = file.spec(qwen3_5.gguf_layers(file, tiled=False), names, interleaved=("attn_q", "ssm_in", "ssm_ba"))
    return with_gguf_head(file, spec)


FAMILY = Family(
    ("qwen3_next",),
    describe,
    windows=False,
    layer_types=qwen3_5.LAYER_TYPES,
    gguf={"qwen3next": describe_gguf},
    names=NAMES,
    interleaved=(NAMES["query"], _WIDE, _NARROW),
)
