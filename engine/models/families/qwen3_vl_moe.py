"""The text model of Qwen3-VL's mixtures of experts."""

from engine.models.families import qwen3_moe
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    return qwen3_moe.spec(model, normalize=True, transposed=("mlp.experts.gate_up_proj", "mlp.experts.down_proj"))


FAMILY = Family(("qwen3_vl_moe_text",), describe)
