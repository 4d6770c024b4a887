"""Granite 3, with or without experts: Llama with four multipliers. Its GGUF files are read as Granite 4's are."""

from collections.abc import Iterable
from typing import Any

from engine.kernels.interface import Routing
from engine.models.families import llama
from engine.models.layers.experts import Experts, expert_names, stack_names
from engine.models.model_config import Family, ModelConfig, NotTunedError
from engine.models.spec import Layer, ModelSpec

FUSED = "input_linear", "input_linear", "output_linear"
NAMES = llama.NAMES | {"router": "block_sparse_moe.router.layer"} | expert_names("block_sparse_moe", *FUSED)
OTHER_NAMES = *stack_names("block_sparse_moe"), {"router": "block_sparse_moe.router"}


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    dense = model.dense(text.hidden_act, getattr(text, "mlp_bias", False))
    sparse = text.model_type == "granitemoe"
    mlp = Experts(dense, Routing(text.num_local_experts, text.num_experts_per_tok)) if sparse else dense
    layers = [Layer(model.attention(kind, **attention_fields(model)), mlp) for kind in model.layer_types]
    return spec(model, layers, names=NAMES, other_names=OTHER_NAMES)


def attention_fields(model: ModelConfig) -> dict[str, Any]:
    bias = model.text.attention_bias
    return {"scale": float(model.text.attention_multiplier), "input_bias": bias, "output_bias": bias}


def spec(model: ModelConfig, layers: Iterable[Layer], **fields: Any) -> ModelSpec:
    text = model.text
    if min(text.residual_multiplier, text.attention_multiplier) <= 0:
        raise NotTunedError("the tuned decoder takes only multipliers above 0")
    scales = {"embedding_scale": float(text.embedding_multiplier), "residual_scale": float(text.residual_multiplier)}
    return model.spec(layers, norm_eps=text.rms_norm_eps, logit_scale=1 / text.logits_scaling, **scales, **fields)


FAMILY = Family(("granite", "granitemoe"), describe, windows=False)
