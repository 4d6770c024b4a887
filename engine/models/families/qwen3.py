"""Qwen3's dense models, and the text models of Qwen3-VL's."""

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    bias, mlp = model.text.attention_bias, model.dense(model.text.hidden_act)
    mixers = [model.attention(kind, input_bias=bias, output_bias=bias, head_norms=True) for kind in model.layer_types]
    return model.spec([Layer(mixer, mlp) for mixer in mixers], names=llama.NAMES, norm_eps=model.text.rms_norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    return file.spec(Layer(file.attention(index, head_norms=True), file.dense(index)) for index in file.layers)


FAMILY = Family(("qwen3", "qwen3_vl_text"), describe, gguf={"qwen3": describe_gguf}, names=llama.NAMES)
