"""The tuned families. Each is a function from its transformers config to the ways in which its spec is its own."""

from collections.abc import Callable
from typing import Any

from engine.models.spec import Names

Fields = dict[str, Any]  # of ModelSpec

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


class NotTunedError(Exception):
    """Says why a model takes the generic path."""


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise NotTunedError(f"the tuned decoder lacks the activation {name!r}")
    return _ACTIVATIONS[name]


def _mistral(config: Any) -> Fields:
    return {"norm_eps": config.rms_norm_eps, "activation": _activation(config.hidden_act)}


def _attention_biases(config: Any) -> Fields:
    return {"qkv_bias": config.attention_bias, "attention_out_bias": config.attention_bias}


def _llama(config: Any) -> Fields:
    return _mistral(config) | _attention_biases(config) | {"mlp_bias": config.mlp_bias}


def _qwen2(config: Any) -> Fields:
    return _mistral(config) | {"qkv_bias": True}


def _qwen3(config: Any) -> Fields:
    return _mistral(config) | _attention_biases(config) | {"names": Names(head_norms=_HEAD_NORMS)}


def _phi3(config: Any) -> Fields:
    return _mistral(config) | {"names": Names(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))}


def _gemma3(config: Any) -> Fields:
    if config.final_logit_softcapping or config.attn_logit_softcapping:
        raise NotTunedError("the tuned decoder lacks soft-capping")
    post_norms = ("post_attention_layernorm", "post_feedforward_layernorm")
    return _attention_biases(config) | {
        "names": Names(head_norms=_HEAD_NORMS, mlp_norm="pre_feedforward_layernorm", post_norms=post_norms),
        "norm_eps": config.rms_norm_eps,
        "norm_offset": 1.0,
        "activation": _activation(config.hidden_activation),
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "embedding_scale": config.hidden_size**0.5,
    }


def _lfm2(config: Any) -> Fields:
    inner = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        inner = 2 * inner // 3
        if config.block_ffn_dim_multiplier is not None:
            inner = int(inner * config.block_ffn_dim_multiplier)
            inner += -inner % config.block_multiple_of
    names = Names(
        mixer_norm="operator_norm",
        head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        attention_out="self_attn.out_proj",
        mlp_norm="ffn_norm",
        gate_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        final_norm="embedding_norm",
    )
    return {"names": names, "norm_eps": config.norm_eps, "intermediate_size": inner, "conv_bias": config.conv_bias}


FAMILIES: dict[str, Callable[[Any], Fields]] = {
    "llama": _llama,
    "mistral": _mistral,
    "ministral": _mistral,  # what transformers calls a Mistral whose config lists layer_types
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "lfm2": _lfm2,
}
WITHOUT_WINDOWS = {"llama", "lfm2"}  # their code ignores a sliding_window in the config
WITH_PARTIAL_ROPE = {"phi3"}
WITH_CONVOLUTIONS = {"lfm2"}
