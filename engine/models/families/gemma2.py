"""Gemma 2."""

from engine.models.families import gemma3
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

_LAYERS_OF_27B = 46


def describe(model: ModelConfig) -> ModelSpec:
    return gemma3.spec(model, softcap=model.text.attn_logit_softcapping or None)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """The first files named neither the window nor the caps. None holds the scale of queries."""
    scale = (file.hidden_size / file.heads if len(file.layers) == _LAYERS_OF_27B else file.head_size) ** -0.5
    window, own = file.window() or 4096, {"scale": scale, "softcap": file.cap("attn", 50.0)}
    layers = [
        Layer(file.attention(index, window if slides else None, **own), file.dense(index, "gelu_tanh"), post_norms=True)
        for index, slides in enumerate(file.sliding_layers(2))
    ]
    return file.spec(layers, embedding_scale=file.hidden_size**0.5, logit_cap=file.cap("final", 30.0))


FAMILY = Family(("gemma2",), describe, gguf={"gemma2": describe_gguf}, names=gemma3.NAMES)
