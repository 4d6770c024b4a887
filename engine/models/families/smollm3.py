"""SmolLM3: Llama, with some layers that have no positions."""

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

_PERIOD = 4  # of those layers, which a GGUF need not state


def describe(model: ModelConfig) -> ModelSpec:
    text, bias = model.text, model.text.attention_bias
    mlp = model.dense(text.hidden_act, text.mlp_bias)
    layers = [
        Layer((model.attention if rotates else model.unrotated)(kind, input_bias=bias, output_bias=bias), mlp)
        for kind, rotates in zip(model.layer_types, text.no_rope_layers, strict=False)
    ]
    return model.spec(layers, names=llama.NAMES, norm_eps=text.rms_norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    pattern = enumerate(file.pattern("attention.rope_pattern", _PERIOD))
    mixers = [file.attention(index) if rotates else file.unrotated(index) for index, rotates in pattern]
    return file.spec(map(Layer, mixers, map(file.dense, file.layers)), paired_rows=True)


FAMILY = Family(("smollm3",), describe, gguf={"smollm3": describe_gguf}, names=llama.NAMES)
