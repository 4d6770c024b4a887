"""Llama, and what is built like it, such as SmolLM2."""

from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = {
    "mixer_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "final_norm": "norm",
}


def describe(model: ModelConfig) -> ModelSpec:
    text, bias = model.text, model.text.attention_bias
    mlp = model.dense(text.hidden_act, text.mlp_bias)
    layers = [Layer(model.attention(kind, input_bias=bias, output_bias=bias), mlp) for kind in model.layer_types]
    return model.spec(layers, names=NAMES, norm_eps=text.rms_norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """Mistral's and Mixtral's files have this architecture too."""
    layers = [Layer(file.attention(index, file.window()), file.mlp(index)) for index in file.layers]
    return file.spec(layers, paired_rows=True)


FAMILY = Family(("llama",), describe, windows=False, gguf={"llama": describe_gguf}, names=NAMES)
