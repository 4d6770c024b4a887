"""Phi-3 and Phi-4, whose matrices are stored fused."""

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = llama.NAMES | dict.fromkeys(["query", "key", "value"], "self_attn.qkv_proj")
NAMES |= dict.fromkeys(["gate", "up"], "mlp.gate_up_proj")


def describe(model: ModelConfig) -> ModelSpec:
    mlp = model.dense(model.text.hidden_act)
    layers = [Layer(model.attention(kind, partial_rope=True), mlp) for kind in model.layer_types]
    return model.spec(layers, names=NAMES, norm_eps=model.text.rms_norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    layers = [Layer(file.attention(index, file.window()), file.dense(index)) for index in file.layers]
    return file.spec(layers, {"gate": "ffn_up"})


FAMILY = Family(("phi3",), describe, gguf={"phi3": describe_gguf}, names=NAMES)
