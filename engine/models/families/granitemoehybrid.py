"""Granite 4, with or without Mamba-2 layers, experts and RoPE."""

from engine.kernels.interface import Routing
from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names, stack_names
from engine.models.layers.recurrent import Mamba2, mamba_names, mamba_shape
from engine.models.model_config import Family, ModelConfig, NotTunedError
from engine.models.spec import Layer, ModelSpec

_FUSED = "input_linear", "input_linear", "output_linear"
NAMES = llama.NAMES | mamba_names("mamba") | {"router": "block_sparse_moe.router.layer"}
NAMES |= expert_names("shared_mlp", *_FUSED, prefix="") | expert_names("shared_mlp", *_FUSED, prefix="shared_")
NAMES |= expert_names("block_sparse_moe", *_FUSED)
OTHER_NAMES = *stack_names("block_sparse_moe"), {"router": "block_sparse_moe.router"}, expert_names("mlp", prefix="")
LAYER_TYPES = {"linear_attention": Mamba2.label}


def describe(model: ModelConfig) -> ModelSpec:
    text, bias = model.text, model.text.attention_bias
    if min(text.residual_multiplier, text.attention_multiplier) <= 0:
        raise NotTunedError("the tuned decoder takes only multipliers above 0")
    attention = model.attention if text.position_embedding_type == "rope" else model.unrotated
    own = {"scale": float(text.attention_multiplier), "input_bias": bias, "output_bias": bias}
    mixers = [_mamba(model) if kind in LAYER_TYPES else attention(kind, **own) for kind in model.layer_types]
    shared = model.dense(text.hidden_act, size=text.shared_intermediate_size)
    routing = Routing(text.num_local_experts, text.num_experts_per_tok)
    experts = Experts(model.dense(text.hidden_act), routing, shared=shared if shared.size else None)
    return model.spec(
        [Layer(mixer, experts if routing.experts else shared) for mixer in mixers],
        names=NAMES,
        other_names=OTHER_NAMES,
        norm_eps=text.rms_norm_eps,
        embedding_scale=float(text.embedding_multiplier),
        residual_scale=float(text.residual_multiplier),
        logit_scale=1 / text.logits_scaling,
    )


def _mamba(model: ModelConfig) -> Mamba2:
    text = model.text
    model.require("hidden_act", "silu", "swish")
    sizes = text.mamba_n_groups, text.mamba_n_heads, text.mamba_d_state, text.mamba_d_head, text.mamba_d_conv
    shape = mamba_shape(*sizes, limits=text.time_step_limit)
    return Mamba2(shape, text.rms_norm_eps, text.mamba_proj_bias, text.mamba_conv_bias)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """Without Mamba-2 layers it has the architecture of Granite 3. Whether RoPE is "finetuned" says if it applies."""
    file.pass_over("ssm.", "expert_used_count")
    attention = file.attention if file.get("rope.scaling.finetuned", True) else file.unrotated
    scale, layers = file.number("attention.scale", file.head_size**-0.5), []
    shared = file.size("expert_shared_feed_forward_length", 0, least=0)
    for index in file.layers:
        mixer = attention(index, scale=scale) if file.kv_heads(index) else file.mamba(index)
        layers.append(Layer(mixer, DenseMlp(shared) if shared and not file.get("expert_count") else file.mlp(index)))
    embedding, residual, logit = (file.number(f"{key}_scale", 1.0) for key in ("embedding", "residual", "logit"))
    scales = {"embedding_scale": embedding, "residual_scale": residual, "logit_scale": 1 / logit}
    return file.spec(layers, None, paired_rows=True, **scales)


_GGUF = {"granitehybrid": describe_gguf, "granite": describe_gguf, "granitemoe": describe_gguf}
FAMILY = Family(("granitemoehybrid",), describe, windows=False, layer_types=LAYER_TYPES, gguf=_GGUF)
