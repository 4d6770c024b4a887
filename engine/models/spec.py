"""A model described in plain values: enough to plan its memory and, for a tuned family, to run it."""

from typing import Literal

import msgspec

from cache.layout import AttentionKind, LayerKind

DType = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}


class Rope(msgspec.Struct, frozen=True):
    type: str  # transformers' rope_type
    theta: float
    dims: int  # the leading dimensions of each head that rotate


class Layer(msgspec.Struct, frozen=True):
    rope: Rope


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # transformers' model_type
    dtype: DType  # of the checkpoint
    context: int
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    norm_eps: float
    activation: str
    tied_head: bool

    def resolve_dtype(self, setting: Literal["auto"] | DType) -> DType:
        return self.dtype if setting == "auto" else setting

    def layer_kinds(self, dtype: DType, rollback: int = 0) -> list[LayerKind]:
        """What each layer keeps in the cache."""
        return [AttentionKind(2 * self.kv_heads * self.head_size * DTYPE_BYTES[dtype]) for _ in self.layers]

    def weight_bytes(self, dtype: DType) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        layer = self.hidden_size * (attention + 3 * self.intermediate_size + 2)
        embeddings = (1 if self.tied_head else 2) * self.vocab_size * self.hidden_size
        return (len(self.layers) * layer + embeddings) * DTYPE_BYTES[dtype]
