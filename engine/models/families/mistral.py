"""Mistral. transformers calls one whose config lists layer_types a Ministral."""

from engine.models.families import llama
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    layers = [Layer(model.attention(kind), model.dense(model.text.hidden_act)) for kind in model.layer_types]
    return model.spec(layers, names=llama.NAMES, norm_eps=model.text.rms_norm_eps)


FAMILY = Family(("mistral", "ministral"), describe)
