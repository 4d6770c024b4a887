"""Helium: Llama, with RoPE that turns neighbouring dimensions together."""

from engine.models.families import llama
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    layers = []
    for layer in model.layers:
        mixer = layer.attention(paired=True, input_bias=text.attention_bias)
        layers.append(Layer(mixer, layer.dense(text.hidden_act, text.mlp_bias)))
    return model.spec(layers, names=llama.NAMES, norm_eps=text.rms_norm_eps)


FAMILY = Family(("helium",), describe, windows=False)
