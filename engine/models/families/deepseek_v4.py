"""DeepSeek V4, which transformers loads and generic/deepseek/ runs."""

import json
from typing import Any

from msgspec.structs import replace

from engine.models.layers.compressed_attention import CompressedAttention, Compression
from engine.models.model_config import Family, ModelConfig
from engine.models.refusals import refusal
from engine.models.spec import DraftHead, ModelSpec

_LAYER_TYPES = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
_HEAD_ALONE = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
_HEAD_ALONE |= {"vocab_size": 1} | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    if reason := _objection(text):
        raise refusal(text.model_type, reason)
    shape = text.num_attention_heads, text.head_dim, model.window("sliding_attention")
    mixers = [CompressedAttention(*shape, _compression(text, kind)) for kind in model.layer_types]
    spec = model.generic_spec(f"{text.model_type} is not one of the tuned families", mixers, streams=text.hc_mult)
    assert spec.generic
    alone = json.dumps(json.loads(spec.generic.config) | _HEAD_ALONE)
    head = DraftHead(
        CompressedAttention(*shape, None, first=1),
        spec.layers[-1].mlp,
        stem="mtp.0.",
        block="mtp.0.",
        announced=bool(text.num_nextn_predict_layers),
        generic=replace(spec.generic, config=alone),
    )
    return replace(spec, draft_head=head, names={"head_input": "e_proj"})


def _compression(text: Any, layer_type: str) -> Compression | None:
    if layer_type == "sliding_attention":
        return None
    rate = text.compress_rates[layer_type]
    if layer_type == "compressed_sparse_attention":
        return Compression(rate, 2, (text.head_dim, text.index_head_dim), text.index_n_heads, text.index_topk)
    return Compression(rate, 1, (text.head_dim,))


def _objection(text: Any) -> str | None:
    """transformers builds such a model without complaint, and the kernels trust their sizes."""
    if text.hidden_act not in ("silu", "swish"):
        return f"its activation is {text.hidden_act}, and only SiLU is served"
    if not 1 <= text.num_experts_per_tok <= text.n_routed_experts:
        return f"it chooses {text.num_experts_per_tok} of its {text.n_routed_experts} experts for each token"
    names, sizes = ["sliding_window", "hc_mult", "o_groups"], [text.head_dim]
    if "compressed_sparse_attention" in text.layer_types:
        names += ["index_topk", "index_n_heads"]
        sizes.append(text.index_head_dim)
    counts = {name: getattr(text, name) for name in names}
    for kind in sorted(set(text.layer_types) - {"sliding_attention"}):
        counts[f"rate for {kind}"] = text.compress_rates.get(kind)
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            return f"its {name} is {count}, which is not a positive whole number"
    if text.num_attention_heads * text.head_dim % text.o_groups:
        return f"the output of its {text.num_attention_heads} heads does not divide among {text.o_groups} o_groups"
    for rope in ("main", "compress"):
        rotated = int(text.head_dim * text.rope_parameters[rope].get("partial_rotary_factor", 1.0))
        if rotated + rotated % 2 > (size := min(sizes) if rope == "compress" else text.head_dim):
            return f"its RoPE rotates {rotated} dimensions of a head that has {size}"
    return None


FAMILY = Family(("deepseek_v4",), describe, layer_types=dict.fromkeys(_LAYER_TYPES, "compressed attention"))
