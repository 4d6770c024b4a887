"""LFM2, in which short convolutions take the place of most attention layers."""

from collections.abc import Iterator

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.short_convolution import ShortConvolution
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = llama.NAMES | {
    "mixer_norm": "operator_norm",
    "query_norm": "self_attn.q_layernorm",
    "key_norm": "self_attn.k_layernorm",
    "attention_output": "self_attn.out_proj",
    "conv_input": "conv.in_proj",
    "taps": "conv.conv",
    "conv_output": "conv.out_proj",
    "mlp_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
    "final_norm": "embedding_norm",
}
GGUF_NAMES = {
    "conv_input": "shortconv.in_proj",
    "taps": "shortconv.conv",
    "conv_output": "shortconv.out_proj",
    "final_norm": "token_embd_norm",
}
LAYER_TYPES = {"conv": "convolutions"}


def mixers(model: ModelConfig) -> list[Attention | ShortConvolution]:
    convolution = ShortConvolution(model.text.conv_L_cache, model.text.conv_bias)
    return [convolution if kind == "conv" else model.attention(kind, head_norms=True) for kind in model.layer_types]


def describe(model: ModelConfig) -> ModelSpec:
    text, inner = model.text, model.text.intermediate_size
    if text.block_auto_adjust_ff_dim:
        inner = 2 * inner // 3
        if text.block_ffn_dim_multiplier is not None:
            inner = int(inner * text.block_ffn_dim_multiplier)
            inner += -inner % text.block_multiple_of
    return model.spec([Layer(mixer, DenseMlp(inner)) for mixer in mixers(model)], names=NAMES, norm_eps=text.norm_eps)


def gguf_mixers(file: GgufConfig) -> Iterator[Attention | ShortConvolution]:
    taps = file.size("shortconv.l_cache", least=2)
    for index in file.layers:
        convolution = ShortConvolution(taps, file.has(index, "shortconv.conv.bias"))
        yield file.attention(index, file.window(), head_norms=True) if file.kv_heads(index) else convolution


def describe_gguf(file: GgufConfig) -> ModelSpec:
    return file.spec(map(Layer, gguf_mixers(file), map(file.dense, file.layers)), GGUF_NAMES)


FAMILY = Family(("lfm2",), describe, windows=False, layer_types=LAYER_TYPES, gguf={"lfm2": describe_gguf}, names=NAMES)
