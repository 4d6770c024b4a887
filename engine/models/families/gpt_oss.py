"""gpt-oss."""

from msgspec.structs import replace

from engine.kernels.interface import CLAMP, CLAMPED_SLOPE, Routing
from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

_STACKS = expert_names("mlp.experts", "gate_up_proj", "gate_up_proj")
NAMES = llama.NAMES | _STACKS | {"sinks": "self_attn.sinks", "router": "mlp.router"}
OTHER_NAMES = expert_names("mlp.experts"), expert_names("mlp.experts.{}")  # as MLX and as quantizers have them
GGUF_NAMES = {"sinks": "attn_sinks.weight", "mlp_norm": "post_attention_norm"}


def describe(model: ModelConfig) -> ModelSpec:
    text, bias = model.text, model.text.attention_bias
    model.require("swiglu_limit", CLAMP)
    model.require("swiglu_alpha", CLAMPED_SLOPE)
    routing = Routing(text.num_local_experts, text.num_experts_per_tok)
    experts = Experts(DenseMlp(text.intermediate_size, "clamped_silu", bias=True), routing, router_bias=True)
    return model.spec(
        [
            Layer(model.attention(kind, input_bias=bias, output_bias=bias, sinks=True), experts)
            for kind in model.layer_types
        ],
        names=NAMES,
        other_names=OTHER_NAMES,
        interleaved=(NAMES["expert_gate"],),
        transposed=tuple(_STACKS.values()),
        norm_eps=text.rms_norm_eps,
    )


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """Its YaRN does not round the ends of its ramp, which older files do not say."""
    rope, layers = file.read_rope(truncate=False), []
    for index, slides in enumerate(file.sliding_layers(2)):
        mixer = file.attention(index, file.window() if slides else None, rope, sinks=True)
        experts = file.experts(index, activation="clamped_silu")
        layers.append(Layer(mixer, replace(experts, expert=replace(experts.expert, bias=True), router_bias=True)))
    return file.spec(layers, GGUF_NAMES)


FAMILY = Family(("gpt_oss",), describe, generic_lacks="attention sinks", gguf={"gpt-oss": describe_gguf}, names=NAMES)
