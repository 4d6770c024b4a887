"""Granite 4, with or without Mamba-2 layers, experts and RoPE."""

from engine.kernels.interface import Routing
from engine.models.families import granite
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names
from engine.models.layers.recurrent import Mamba2, mamba_names, mamba_shape
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = granite.NAMES | mamba_names("mamba") | expert_names("shared_mlp", *granite.FUSED, prefix="")
NAMES |= expert_names("shared_mlp", *granite.FUSED, prefix="shared_")
OTHER_NAMES = *granite.OTHER_NAMES, expert_names("mlp", prefix="")
LAYER_TYPES = {"linear_attention": Mamba2.label}


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    attention = model.attention if text.position_embedding_type == "rope" else model.unrotated
    own = granite.attention_fields(model)
    mixers = [_mamba(model) if kind in LAYER_TYPES else attention(kind, **own) for kind in model.layer_types]
    shared = model.dense(text.hidden_act, size=text.shared_intermediate_size)
    routing = Routing(text.num_local_experts, text.num_experts_per_tok)
    experts = Experts(model.dense(text.hidden_act), routing, shared=shared if shared.size else None)
    layers = [Layer(mixer, experts if routing.experts else shared) for mixer in mixers]
    return granite.spec(model, layers, names=NAMES, other_names=OTHER_NAMES)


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
FAMILY = Family(
    ("granitemoehybrid",),
    describe,
    windows=False,
    layer_types=LAYER_TYPES,
    gguf=_GGUF,
    names=NAMES,
    relatives=(granite.NAMES,),
)
