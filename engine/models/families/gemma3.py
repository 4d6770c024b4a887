"""Gemma 3's text model."""

from typing import Any

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.layers.kind import Rope
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = llama.NAMES | {
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_LAYERS_OF_27B = 62


def describe(model: ModelConfig) -> ModelSpec:
    """Its code does not apply the config's attn_logit_softcapping."""
    return spec(model, head_norms=True)


def spec(model: ModelConfig, **attention: Any) -> ModelSpec:
    text, bias = model.text, model.text.attention_bias
    attention |= {"scale": text.query_pre_attn_scalar**-0.5, "input_bias": bias, "output_bias": bias}
    mlp = model.dense(text.hidden_activation)
    layers = [Layer(model.attention(kind, **attention), mlp, post_norms=True) for kind in model.layer_types]
    scales = {"embedding_scale": text.hidden_size**0.5, "logit_cap": text.final_logit_softcapping or None}
    return model.spec(layers, names=NAMES, norm_eps=text.rms_norm_eps, norm_offset=1.0, **scales)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """Its norms are stored with the 1 added. A file does not hold the scale of queries, which differs in the 27B."""
    scale = (file.hidden_size / file.heads if len(file.layers) == _LAYERS_OF_27B else file.head_size) ** -0.5
    window, local = file.window(), Rope("default", file.number("rope.freq_base_swa", 10_000.0), file.rope.dims)
    layers = []
    for index, slides in enumerate(file.sliding_layers(6)):
        own = (window, local) if window and slides else (None, file.rope)
        mixer = file.attention(index, *own, scale=scale, head_norms=True)
        layers.append(Layer(mixer, file.dense(index, "gelu_tanh"), post_norms=True))
    return file.spec(layers, embedding_scale=file.hidden_size**0.5, logit_cap=file.cap("final"))


FAMILY = Family(("gemma3_text",), describe, gguf={"gemma3": describe_gguf}, names=NAMES)
