"""Phi-3 and Phi-4, whose matrices are stored fused."""

from engine.models.families import llama
from engine.models.gguf_config import Conversion, GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = llama.NAMES | {
    "query": "self_attn.qkv_proj",
    "key": "self_attn.qkv_proj",
    "value": "self_attn.qkv_proj",
    "gate": "mlp.gate_up_proj",
    "up": "mlp.gate_up_proj",
}


def describe(model: ModelConfig) -> ModelSpec:
    layers = [Layer(layer.attention(partial_rope=True), layer.dense(model.text.hidden_act)) for layer in model.layers]
    return model.spec(layers, names=NAMES, norm_eps=model.text.rms_norm_eps)


class Phi3Gguf(GgufConfig):
    """Translates the phi3 architecture."""

    def conversion(self) -> Conversion:
        return Conversion(names={"gate": "ffn_up"})

    @property
    def sliding_window(self) -> int | None:
        return self.stated_window


FAMILY = Family(("phi3",), describe, gguf={"phi3": Phi3Gguf})
