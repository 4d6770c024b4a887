"""Llama, and what is built like it, such as SmolLM2."""

from engine.models.gguf_config import Conversion, GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = {
    "mixer_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "final_norm": "norm",
}


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    layers = []
    for layer in model.layers:
        mixer = layer.attention(input_bias=text.attention_bias, output_bias=text.attention_bias)
        layers.append(Layer(mixer, layer.dense(text.hidden_act, text.mlp_bias)))
    return model.spec(layers, names=NAMES, norm_eps=text.rms_norm_eps)


class LlamaGguf(GgufConfig):
    """Translates the llama architecture, which Mistral's and Mixtral's files have too."""

    def conversion(self) -> Conversion:
        return Conversion(permuted_rows=True)

    @property
    def model_type(self) -> str:
        return "mixtral" if self.has_experts else "llama"

    @property
    def sliding_window(self) -> int | None:
        return self.stated_window

    @property
    def intermediate_size(self) -> int:
        return self.moe_intermediate_size if self.has_experts else super().intermediate_size


FAMILY = Family(("llama",), describe, windows=False, gguf={"llama": LlamaGguf})
