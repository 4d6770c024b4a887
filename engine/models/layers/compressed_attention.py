"""Attention over a sliding window and over pooled rows, in which every key is its own value.

Its tensors stay in transformers' modules, and generic/deepseek/ runs it.
"""

from typing import ClassVar

import msgspec

from cache.layout import AttentionKind, CompressedKind, LayerKind, RollingKind
from engine.models.layers.kind import Kind
from engine.models.precision import Precision

TILE_SCORES = 2**22  # attention takes as many queries at a time as have this many scores


class Compression(msgspec.Struct, frozen=True):
    """Beside its window, a layer attends to one pooled row for each `rate` tokens."""

    rate: int
    groups: int  # that a row pools: its own, or the one before it too
    sizes: tuple[int, ...]  # of a row's key for attention, and of any for an indexer that chooses among rows
    index_heads: int = 0


class CompressedAttention(Kind, frozen=True):
    label: ClassVar[str] = "compressed attention"
    kv_heads: ClassVar[int] = 1

    heads: int
    head_size: int
    window: int | None
    compression: Compression | None

    def cache(self, hidden: int, precision: Precision, rollback: int) -> list[LayerKind]:
        """Its window, and then its raw tail and its finished rows."""
        kinds: list[LayerKind] = [AttentionKind(precision.head_bytes(self.head_size), self.window)]
        if pooled := self.compression:
            raw_floats = 2 * pooled.groups * sum(pooled.sizes)  # a token's values and gates, for each of its rows
            kinds.append(RollingKind(4 * raw_floats, pooled.groups * pooled.rate - 1, rollback))
            kinds.append(CompressedKind(sum(map(precision.head_bytes, pooled.sizes)), pooled.rate))
        return kinds

    def row_floats(self, hidden: int) -> int:
        return 2 * (self.heads + 1) * self.head_size

    def scratch_bytes(self, context: int) -> int:
        """It copies one sequence's compressed rows out of the cache and widens them, and scores a tile of them."""
        if (pooled := self.compression) is None:
            return 0
        rows = context // pooled.rate
        return 4 * (2 * rows * sum(pooled.sizes) + 3 * max(TILE_SCORES, rows * max(self.heads, pooled.index_heads)))
