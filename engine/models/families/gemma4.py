"""Gemma 4's text models: dense or with experts, with or without embeddings for each layer and shared caches."""

from typing import Any

from msgspec.structs import replace

from engine.kernels.interface import Routing
from engine.models.families import gemma3
from engine.models.gguf_config import FULL, SLIDING, Conversion
from engine.models.layers.dense import DenseMlp
from engine.models.layers.dense_and_experts import DenseAndExperts
from engine.models.layers.experts import Experts, expert_names
from engine.models.layers.layer_inputs import LayerInput
from engine.models.model_config import Family, LayerConfig, ModelConfig
from engine.models.refusals import refusal
from engine.models.spec import Layer, ModelSpec

NAMES = gemma3.NAMES | {
    "layer_scale": "layer_scalar",
    "router": "router.proj",
    "router_scale": "router.scale",
    "expert_scales": "router.per_expert_scale",
    "dense_post_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_post_norm": "post_feedforward_layernorm_2",
    "input_gate": "per_layer_input_gate",
    "input_output": "per_layer_projection",
    "input_post_norm": "post_per_layer_input_norm",
    "input_table": "embed_tokens_per_layer",
    "input_projection": "per_layer_model_projection",
    "input_projection_norm": "per_layer_projection_norm",
    **expert_names("experts", "gate_up_proj", "gate_up_proj"),
}
OTHER_NAMES = expert_names("experts.{}"), expert_names("experts.switch_glu")  # as quantizers and as MLX have them
GGUF_NAMES = {
    "layer_scale": "layer_output_scale.weight",
    "router_scale": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "dense_post_norm": "post_ffw_norm_1",
    "experts_norm": "pre_ffw_norm_2",
    "experts_post_norm": "post_ffw_norm_2",
    "input_gate": "inp_gate",
    "input_output": "proj",
    "input_post_norm": "post_norm",
    "input_table": "per_layer_token_embd",
    "input_projection": "per_layer_model_proj",
    "input_projection_norm": "per_layer_proj_norm",
}
_UNFUSED = {"query": "attn_q", "key": "attn_k", "value": "attn_v"}  # a GGUF fuses only where there are all three


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    input_size = getattr(text, "hidden_size_per_layer_input", 0)
    if input_size and text.vocab_size_per_layer_input != text.vocab_size:
        raise refusal(model.family, "its embeddings for each layer are for another vocabulary than its own")
    layers = zip(model.layers, _cache_sources(model), strict=True)
    return model.spec(
        [_layer(layer, source, input_size) for layer, source in layers],
        names=NAMES,
        other_names=OTHER_NAMES,
        norm_eps=text.rms_norm_eps,
        embedding_scale=text.hidden_size**0.5,
        logit_cap=text.final_logit_softcapping or None,
    )


def _layer(layer: LayerConfig, source: int | None, input_size: int) -> Layer:
    text = layer.text
    mixer = layer.attention(
        scale=1.0,
        input_bias=text.attention_bias,
        output_bias=text.attention_bias,
        head_norms=True,
        value_norm=True,
        keys_as_values=text.attention_k_eq_v and layer.type == FULL,
        source=source,
    )
    dense = layer.dense(text.hidden_activation)
    if text.use_double_wide_mlp and source is not None:
        dense = replace(dense, size=2 * dense.size)
    mlp: DenseMlp | DenseAndExperts = dense
    if getattr(text, "enable_moe_block", False):
        routing = Routing(text.num_experts, text.top_k_experts)
        mlp = DenseAndExperts(dense, Experts(replace(dense, size=text.moe_intermediate_size), routing))
    layer_input = LayerInput(input_size, layer.index, dense.activation) if input_size else None
    return Layer(mixer, mlp, post_norms=True, input=layer_input, scaled=True)


def _cache_sources(model: ModelConfig) -> list[int | None]:
    """For each layer, the layer whose cache it reads, or None if it has its own.

    Each of the last `num_kv_shared_layers` reads that of the last layer of its type that has one.
    """
    types = model.layer_types
    owners = max(len(types) - model.text.num_kv_shared_layers, 0)
    last_owner = {layer_type: index for index, layer_type in enumerate(types[:owners])}
    if last_owner.keys() != set(types):
        reason = "some of its layers read a cache that none of its layers writes, as in an assistant model"
        raise refusal(model.family, reason)
    return [None if index < owners else last_owner[layer_type] for index, layer_type in enumerate(types)]


class Gemma4Gguf(gemma3.GemmaGguf):
    """Translates the gemma4 architecture.

    The layers that see everything leave most of a head unrotated, by huge divisors in `rope_freqs`.
    """

    unused_keys = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    use_double_wide_mlp = False  # the file has each layer's own size

    vocab_size_per_layer_input = gemma3.GemmaGguf.vocab_size
    enable_moe_block = gemma3.GemmaGguf.has_experts
    top_k_experts = gemma3.GemmaGguf.num_experts_per_tok

    def conversion(self) -> Conversion:
        return Conversion(names=GGUF_NAMES, other_names=(_UNFUSED,))

    def unused_tensors(self) -> tuple[str, ...]:
        shares_cache = self.layer >= self.num_hidden_layers - self.num_kv_shared_layers
        return ("attn_k.", "attn_v.", "attn_k_norm.") if shares_cache else ()

    @property
    def layer_type(self) -> str:
        return self.patterned_type(period=6)

    @property
    def head_dim(self) -> int:
        return self.checked_head_size("_swa" if self.layer_type == SLIDING else "")

    def sliding_rope(self) -> dict[str, Any]:
        return self.local_rope(self.rotated_size("_swa", self.head_dim))

    @property
    def attention_k_eq_v(self) -> bool:
        return not self.has("attn_v.weight", "attn_qkv.weight")

    @property
    def num_kv_shared_layers(self) -> int:
        return self.file.count("attention.shared_kv_layers", most=self.num_hidden_layers)

    @property
    def hidden_size_per_layer_input(self) -> int:
        return self.file.count("embedding_length_per_layer_input")


FAMILY = Family(
    ("gemma4_text", "gemma4_unified_text"),
    describe,
    generic_lacks="layers whose heads differ",
    gguf={"gemma4": Gemma4Gguf},
)
