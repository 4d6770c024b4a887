"""Qwen3.5's mixtures of experts, which have a shared one behind a gate of its own."""

from msgspec.structs import replace

from engine.models.families import qwen3_5, qwen3_moe
from engine.models.layers.experts import Experts, expert_names
from engine.models.model_config import Family, LayerConfig, ModelConfig
from engine.models.spec import ModelSpec

_SHARED = expert_names("mlp.shared_expert", prefix="shared_") | {"shared_router": "mlp.shared_expert_gate"}
NAMES = qwen3_5.NAMES | qwen3_moe.EXPERT_NAMES | _SHARED


def describe(model: ModelConfig) -> ModelSpec:
    return qwen3_5.spec(model, experts, NAMES, qwen3_moe.STACKS)


def experts(layer: LayerConfig, normalize: bool = True) -> Experts:
    shared = layer.dense(layer.text.hidden_act, size=layer.text.shared_expert_intermediate_size)
    return replace(qwen3_moe.experts(layer, normalize), shared=shared, shared_gate=True)


FAMILY = Family(
    ("qwen3_5_moe_text",),
    describe,
    windows=False,
    layer_types=qwen3_5.LAYER_TYPES,
    gguf={"qwen35moe": qwen3_5.Qwen35Gguf},
)
