"""Qwen2 and Qwen2.5."""

from engine.models.families import llama
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    mlp = model.dense(model.text.hidden_act)
    layers = [Layer(model.attention(kind, input_bias=True), mlp) for kind in model.layer_types]
    return model.spec(layers, names=llama.NAMES, norm_eps=model.text.rms_norm_eps)


FAMILY = Family(("qwen2",), describe)
