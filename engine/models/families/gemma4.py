"""Gemma 4's text models: dense or with experts, with or without embeddings for each layer and shared caches."""

from typing import Any

from msgspec.structs import replace

from engine.kernels.interface import Routing
from engine.models.families import gemma3
from engine.models.gguf_config import GgufConfig
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.dense_and_experts import DenseAndExperts
from engine.models.layers.experts import Experts, expert_names
from engine.models.layers.kind import Rope
from engine.models.layers.layer_inputs import LayerInput
from engine.models.model_config import Family, ModelConfig
from engine.models.refusals import refusal
from engine.models.spec import Layer, ModelSpec

_ROLES = {  # in safetensors, and in GGUF
    "layer_scale": ("layer_scalar", "layer_output_scale.weight"),
    "router": ("router.proj", "ffn_gate_inp"),
    "router_scale": ("router.scale", "ffn_gate_inp.scale"),
    "expert_scales": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "dense_post_norm": ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "experts_norm": ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    "experts_post_norm": ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "input_gate": ("per_layer_input_gate", "inp_gate"),
    "input_output": ("per_layer_projection", "proj"),
    "input_post_norm": ("post_per_layer_input_norm", "post_norm"),
    "input_table": ("embed_tokens_per_layer", "per_layer_token_embd"),
    "input_projection": ("per_layer_model_projection", "per_layer_model_proj"),
    "input_projection_norm": ("per_layer_projection_norm", "per_layer_proj_norm"),
}
NAMES = gemma3.NAMES | {role: names[0] for role, names in _ROLES.items()}
NAMES |= expert_names("experts", "gate_up_proj", "gate_up_proj")
OTHER_NAMES = expert_names("experts.{}"), expert_names("experts.switch_glu")  # as quantizers and as MLX have them
GGUF_NAMES = {role: names[1] for role, names in _ROLES.items()}
_UNFUSED = {"query": "attn_q", "key": "attn_k", "value": "attn_v"}  # a file fuses only where there are all three
_ATTENTION: dict[str, Any] = {"scale": 1.0, "head_norms": True, "value_norm": True}


def describe(model: ModelConfig) -> ModelSpec:
    text, bias, layers = model.text, model.text.attention_bias, []
    size = getattr(text, "hidden_size_per_layer_input", 0)
    if size and text.vocab_size_per_layer_input != text.vocab_size:
        raise refusal(text.model_type, "its embeddings for each layer are for another vocabulary than its own")
    sources = _sources(text.model_type, model.layer_types, text.num_kv_shared_layers)
    for index, (kind, source) in enumerate(zip(model.layer_types, sources, strict=True)):
        own = {"source": source, "keys_as_values": text.attention_k_eq_v and kind == "full_attention"}
        mixer = model.attention(kind, input_bias=bias, output_bias=bias, **own, **_ATTENTION)
        width = 2 if text.use_double_wide_mlp and source is not None else 1
        dense = model.dense(text.hidden_activation, size=width * text.intermediate_size)
        experts = None
        if getattr(text, "enable_moe_block", False):
            routing = Routing(text.num_experts, text.top_k_experts)
            experts = Experts(replace(dense, size=text.moe_intermediate_size), routing)
        layers.append(_layer(index, mixer, dense, experts, size, scaled=True))
    return model.spec(
        layers,
        names=NAMES,
        other_names=OTHER_NAMES,
        norm_eps=text.rms_norm_eps,
        embedding_scale=text.hidden_size**0.5,
        logit_cap=text.final_logit_softcapping or None,
    )


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """The layers that see everything leave most of a head unrotated, by huge divisors in `rope_freqs`."""
    pattern, layers = file.sliding_layers(6), []
    size = file.size("embedding_length_per_layer_input", 0, least=0)
    local_size = file.key_size("_swa", file.head_size)
    local = Rope("default", file.number("rope.freq_base_swa", 10_000.0), file.rotated_size("_swa", local_size))
    shared = file.size("attention.shared_kv_layers", 0, 0, len(file.layers))
    for index, (slides, source) in enumerate(zip(pattern, _sources("gemma4_text", pattern, shared), strict=True)):
        shape = (file.window(), local, local_size) if slides else (None, None, None)
        one_projection = not file.has(index, "attn_v.weight", "attn_qkv.weight")
        mixer = file.attention(index, *shape, source=source, keys_as_values=one_projection, **_ATTENTION)
        if source is not None:
            file.pass_over_tensors(index, "attn_k.", "attn_v.", "attn_k_norm.")
        experts = file.experts(index, activation="gelu_tanh") if file.has(index, "ffn_gate_inp.weight") else None
        scaled = file.has(index, GGUF_NAMES["layer_scale"])
        layers.append(_layer(index, mixer, file.dense(index, "gelu_tanh"), experts, size, scaled))
    scale, cap = file.hidden_size**0.5, file.cap("final")
    return file.spec(layers, GGUF_NAMES, other_names=(_UNFUSED,), embedding_scale=scale, logit_cap=cap)


def _layer(index: int, mixer: Attention, dense: DenseMlp, experts: Experts | None, inputs: int, scaled: bool) -> Layer:
    own = LayerInput(inputs, index, dense.activation) if inputs else None
    return Layer(mixer, DenseAndExperts(dense, experts) if experts else dense, True, own, scaled)


def _sources(family: str, types: list[Any], shared: int) -> list[int | None]:
    """Each of the last `shared` layers reads the cache of the last layer of its type that has one."""
    owners = len(types) - shared
    last = {kind: index for index, kind in enumerate(types[: max(owners, 0)])}
    if last.keys() != set(types):
        raise refusal(
            family, "some of its layers read a cache that none of its layers writes, as in an assistant model"
        )
    return [None if index < owners else last[kind] for index, kind in enumerate(types)]


FAMILY = Family(
    ("gemma4_text", "gemma4_unified_text"),
    describe,
    generic_lacks="layers whose heads differ",
    gguf={"gemma4": describe_gguf},
    names=NAMES,
)
