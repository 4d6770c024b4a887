"""LFM2, in which short convolutions take the place of most attention layers."""

from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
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


def describe(model: ModelConfig) -> ModelSpec:
    text, inner = model.text, model.text.intermediate_size
    if text.block_auto_adjust_ff_dim:
        inner = 2 * inner // 3
        if text.block_ffn_dim_multiplier is not None:
            inner = int(inner * text.block_ffn_dim_multiplier)
            inner += -inner % text.block_multiple_of
    convolution = ShortConvolution(text.conv_L_cache, text.conv_bias)
    mixers = [convolution if kind == "conv" else model.attention(kind, head_norms=True) for kind in model.layer_types]
    return model.spec([Layer(mixer, DenseMlp(inner)) for mixer in mixers], names=NAMES, norm_eps=text.norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    taps, layers = file.size("shortconv.l_cache", least=2), []
    for index in file.layers:
        convolution = ShortConvolution(taps, file.has(index, "shortconv.conv.bias"))
        mixer = file.attention(index, file.window(), head_norms=True) if file.kv_heads(index) else convolution
        layers.append(Layer(mixer, file.dense(index)))
    return file.spec(layers, GGUF_NAMES)


FAMILY = Family(("lfm2",), describe, windows=False, layer_types={"conv": "convolutions"}, gguf={"lfm2": describe_gguf})
