"""ERNIE 4.5's dense models: Llama, with RoPE that turns neighbouring dimensions together."""

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    bias = bool(text.use_bias)
    layers = []
    for layer in model.layers:
        mixer = layer.attention(paired=True, input_bias=bias, output_bias=bias)
        layers.append(Layer(mixer, layer.dense(text.hidden_act, bias)))
    return model.spec(layers, names=llama.NAMES, norm_eps=text.rms_norm_eps)


FAMILY = Family(("ernie4_5",), describe, windows=False, gguf={"ernie4_5": GgufConfig})
