"""Qwen3.5's mixtures of experts, which have a shared one behind a gate of its own."""

from engine.kernels.interface import Routing
from engine.models.families import qwen3_5, qwen3_moe
from engine.models.layers.experts import Experts, expert_names
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import ModelSpec

_SHARED = expert_names("mlp.shared_expert", prefix="shared_") | {"shared_router": "mlp.shared_expert_gate"}
NAMES = qwen3_5.NAMES | qwen3_moe.NAMES | _SHARED


def experts(model: ModelConfig, normalize: bool = True) -> Experts:
    text = model.text
    sizes = text.moe_intermediate_size, text.shared_expert_intermediate_size
    routed, shared = (model.dense(text.hidden_act, size=size) for size in sizes)
    routing = Routing(text.num_experts, text.num_experts_per_tok, normalize=normalize)
    return Experts(routed, routing, shared=shared, shared_gate=True)


def describe(model: ModelConfig) -> ModelSpec:
    return qwen3_5.spec(model, [experts(model)] * len(model.layer_types), NAMES, other_names=qwen3_moe.STACKS)


FAMILY = Family(
    ("qwen3_5_moe_text",),
    describe,
    windows=False,
    layer_types=qwen3_5.LAYER_TYPES,
    gguf={"qwen35moe": qwen3_5.describe_gguf},
    names=NAMES,
    interleaved=(NAMES["query"],),
)
