"""What a DeepSeek V4 config adds to the spec, and what it must not ask for. Needs no torch."""

from typing import Any

from msgspec.structs import replace

from engine.models.refusals import refusal
from engine.models.spec import Compression, Layer, ModelSpec

TILE_SCORES = 2**22  # attention takes as many queries at a time as have this many scores


def with_compression(spec: ModelSpec, text: Any, own_code: bool) -> ModelSpec:
    if own_code:
        raise refusal(spec.family, "its compressed attention is served only with transformers' code, not with its own")
    if reason := _objection(text):
        raise refusal(spec.family, reason)
    window = text.sliding_window if text.sliding_window < spec.context else None
    layers = tuple(Layer(window=window, compression=_compression(text, kind)) for kind in text.layer_types)
    return replace(spec, layers=layers, kv_heads=1, keys_are_values=True, streams=text.hc_mult)


def gathering_bytes(spec: ModelSpec, context: int) -> int:
    """Attention copies one sequence's compressed rows out of the cache and widens them, and scores a tile of them."""
    needs = [0]
    for compression in {layer.compression for layer in spec.layers if layer.compression}:
        rows = context // compression.rate
        scores = max(TILE_SCORES, rows * max(spec.heads, compression.index_heads))
        needs.append(4 * (2 * rows * sum(compression.sizes) + 3 * scores))
    return max(needs)


def _compression(text: Any, layer_type: str) -> Compression | None:
    if layer_type == "sliding_attention":
        return None
    rate = text.compress_rates[layer_type]
    if layer_type == "compressed_sparse_attention":
        return Compression(rate, 2, (text.head_dim, text.index_head_dim), text.index_n_heads)
    return Compression(rate, 1, (text.head_dim,))


def _objection(text: Any) -> str | None:
    """transformers builds such a model, and fails only on its first tokens."""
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
