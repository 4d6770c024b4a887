"""SmolLM3: Llama, with some layers that have no positions."""

from engine.models.families import llama
from engine.models.gguf_config import Conversion, GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    rotates = text.no_rope_layers  # despite its name, 1 for each layer that has RoPE
    layers = []
    for layer in model.layers:
        attention = layer.attention if rotates[layer.index] else layer.unrotated
        mixer = attention(input_bias=text.attention_bias, output_bias=text.attention_bias)
        layers.append(Layer(mixer, layer.dense(text.hidden_act, text.mlp_bias)))
    return model.spec(layers, names=llama.NAMES, norm_eps=text.rms_norm_eps)


class SmolLm3Gguf(GgufConfig):
    """Translates the smollm3 architecture."""

    def conversion(self) -> Conversion:
        return Conversion(permuted_rows=True)

    @property
    def no_rope_layers(self) -> list[bool]:
        return [self.file.pattern("attention.rope_pattern", layer, period=4) for layer in range(self.file.layers)]


FAMILY = Family(("smollm3",), describe, gguf={"smollm3": SmolLm3Gguf})
