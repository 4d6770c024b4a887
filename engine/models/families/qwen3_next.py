"""Qwen3-Next, which is Qwen3.5's mixture with a gated delta layer's inputs fused, key head by key head."""

from engine.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from engine.models.families.qwen3_5 import NARROW_ROLES, WIDE_ROLES
from engine.models.gguf_config import Conversion
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.model_config import Family, LayerConfig, ModelConfig
from engine.models.spec import ModelSpec

_WIDE = "linear_attn.in_proj_qkvz"
_NARROW = "linear_attn.in_proj_ba"
NAMES = qwen3_5_moe.NAMES | dict.fromkeys(WIDE_ROLES, _WIDE) | dict.fromkeys(NARROW_ROLES, _NARROW)


def describe(model: ModelConfig) -> ModelSpec:
    return qwen3_5.spec(model, _mlp, NAMES, qwen3_moe.STACKS, interleaved=(_WIDE, _NARROW))


def _mlp(layer: LayerConfig) -> DenseMlp | Experts:
    if qwen3_moe.has_experts(layer):
        return qwen3_5_moe.experts(layer, layer.text.norm_topk_prob)
    return layer.dense(layer.text.hidden_act)


class Qwen3NextGguf(qwen3_5.Qwen35Gguf):
    """Translates the qwen3next architecture."""

    def conversion(self) -> Conversion:
        """Older files keep the wide matrix as it is in safetensors, and newer ones take it apart."""
        fused = self.file.fused("ssm_in", *WIDE_ROLES) | dict.fromkeys(NARROW_ROLES, "ssm_ba")
        return Conversion(
            names=qwen3_5.GGUF_NAMES | fused,
            interleaved=("attn_q", "ssm_in", "ssm_ba"),
            norm_offset_added=True,
            rates_exponentiated=True,
        )


FAMILY = Family(
    ("qwen3_next",),
    describe,
    windows=False,
    layer_types=qwen3_5.LAYER_TYPES,
    gguf={"qwen3next": Qwen3NextGguf},
)
