"""Qwen2 and Qwen2.5."""

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    mlp = model.dense(model.text.hidden_act)
    layers = [Layer(model.attention(kind, input_bias=True), mlp) for kind in model.layer_types]
    return model.spec(layers, names=llama.NAMES, norm_eps=model.text.rms_norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    return file.spec(Layer(file.attention(index), file.dense(index)) for index in file.layers)


FAMILY = Family(("qwen2",), describe, gguf={"qwen2": describe_gguf}, names=llama.NAMES)
