"""Mistral. transformers calls one whose config lists layer_types a Ministral. Its GGUFs have Llama's architecture."""

from engine.models.families import llama
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    layers = [Layer(layer.attention(), layer.dense(model.text.hidden_act)) for layer in model.layers]
    return model.spec(layers, names=llama.NAMES, norm_eps=model.text.rms_norm_eps)


FAMILY = Family(("mistral", "ministral"), describe)
