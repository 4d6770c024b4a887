"""gpt-oss."""

from typing import Any

from engine.kernels.interface import CLAMP, CLAMPED_SLOPE, Routing
from engine.models.families import llama
from engine.models.gguf_config import Conversion, GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

_STACKS = expert_names("mlp.experts", "gate_up_proj", "gate_up_proj")
NAMES = llama.NAMES | _STACKS | {"sinks": "self_attn.sinks", "router": "mlp.router"}
OTHER_NAMES = expert_names("mlp.experts"), expert_names("mlp.experts.{}")  # as MLX and as quantizers have them
GGUF_NAMES = {"sinks": "attn_sinks.weight", "mlp_norm": "post_attention_norm"}


def describe(model: ModelConfig) -> ModelSpec:
    model.require("swiglu_limit", CLAMP)
    model.require("swiglu_alpha", CLAMPED_SLOPE)
    layers = []
    for layer in model.layers:
        text = layer.text
        mixer = layer.attention(input_bias=text.attention_bias, output_bias=text.attention_bias, sinks=True)
        expert = DenseMlp(text.intermediate_size, "clamped_silu", bias=True)
        routing = Routing(text.num_local_experts, text.num_experts_per_tok)
        layers.append(Layer(mixer, Experts(expert, routing, router_bias=True)))
    return model.spec(
        layers,
        names=NAMES,
        other_names=OTHER_NAMES,
        interleaved=(NAMES["expert_gate"],),
        transposed=tuple(_STACKS.values()),
        norm_eps=model.text.rms_norm_eps,
    )


class GptOssGguf(GgufConfig):
    """Translates the gpt-oss architecture."""

    swiglu_limit = CLAMP
    swiglu_alpha = CLAMPED_SLOPE

    def conversion(self) -> Conversion:
        return Conversion(names=GGUF_NAMES)

    @property
    def layer_type(self) -> str:
        return self.patterned_type(period=2)

    @property
    def sliding_window(self) -> int | None:
        return self.stated_window

    @property
    def intermediate_size(self) -> int:
        return self.moe_intermediate_size

    def yarn_parameters(self) -> dict[str, Any]:
        """Its YaRN does not round the ends of its ramp, which older files do not say."""
        return super().yarn_parameters() | {"truncate": self.file.get("rope.scaling.yarn_truncate", False)}


FAMILY = Family(("gpt_oss",), describe, generic_lacks="attention sinks", gguf={"gpt-oss": GptOssGguf})
