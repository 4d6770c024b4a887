"""Qwen2 and Qwen2.5."""

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    layers = [Layer(layer.attention(input_bias=True), layer.dense(model.text.hidden_act)) for layer in model.layers]
    return model.spec(layers, names=llama.NAMES, norm_eps=model.text.rms_norm_eps)


FAMILY = Family(("qwen2",), describe, gguf={"qwen2": GgufConfig})
