"""Granite 3, with or without experts: Llama with four multipliers. Its GGUF files are read as Granite 4's are."""

from collections.abc import Iterable

from engine.kernels.interface import Routing
from engine.models.families import llama
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names, stack_names
from engine.models.model_config import Family, LayerConfig, ModelConfig, NotTunedError
from engine.models.spec import Layer, ModelSpec

FUSED = "input_linear", "input_linear", "output_linear"  # the modules of an MLP's gate, up and down
NAMES = llama.NAMES | {"router": "block_sparse_moe.router.layer"} | expert_names("block_sparse_moe", *FUSED)
OTHER_NAMES = *stack_names("block_sparse_moe"), {"router": "block_sparse_moe.router"}


def describe(model: ModelConfig) -> ModelSpec:
    layers = [Layer(attention(layer), _mlp(layer)) for layer in model.layers]
    return spec(model, layers, NAMES, OTHER_NAMES)


def attention(layer: LayerConfig, rotates: bool = True) -> Attention:
    text = layer.text
    make = layer.attention if rotates else layer.unrotated
    return make(scale=float(text.attention_multiplier), input_bias=text.attention_bias, output_bias=text.attention_bias)


def _mlp(layer: LayerConfig) -> DenseMlp | Experts:
    text = layer.text
    dense = layer.dense(text.hidden_act, getattr(text, "mlp_bias", False))
    if text.model_type == "granitemoe":
        return Experts(dense, Routing(text.num_local_experts, text.num_experts_per_tok))
    return dense


def spec(
    model: ModelConfig, layers: Iterable[Layer], names: dict[str, str], other_names: tuple[dict[str, str], ...]
) -> ModelSpec:
    """The spec of any Granite with these layers."""
    text = model.text
    if min(text.residual_multiplier, text.attention_multiplier) <= 0:
        raise NotTunedError("the tuned decoder takes only multipliers above 0")
    return model.spec(
        layers,
        names=names,
        other_names=other_names,
        norm_eps=text.rms_norm_eps,
        embedding_scale=float(text.embedding_multiplier),
        residual_scale=float(text.residual_multiplier),
        logit_scale=1 / text.logits_scaling,
    )


FAMILY = Family(("granite", "granitemoe"), describe, windows=False)
