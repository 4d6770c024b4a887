"""Gemma 3's text model."""

from engine.models.families import llama
from engine.models.model_config import Family, ModelConfig, NotTunedError
from engine.models.spec import Layer, ModelSpec

NAMES = llama.NAMES | {
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}


def describe(model: ModelConfig) -> ModelSpec:
    text, bias = model.text, model.text.attention_bias
    if text.final_logit_softcapping or text.attn_logit_softcapping:
        raise NotTunedError("the tuned decoder lacks soft-capping")
    own = {"scale": text.query_pre_attn_scalar**-0.5, "input_bias": bias, "output_bias": bias, "head_norms": True}
    mlp = model.dense(text.hidden_activation)
    layers = [Layer(model.attention(kind, **own), mlp, post_norms=True) for kind in model.layer_types]
    scale = text.hidden_size**0.5
    return model.spec(layers, names=NAMES, norm_eps=text.rms_norm_eps, norm_offset=1.0, embedding_scale=scale)


FAMILY = Family(("gemma3_text",), describe)
