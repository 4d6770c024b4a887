"""Attention over a sliding window and over pooled rows, in which every key is its own value.

transformers loads its tensors, and generic/deepseek/ runs it.
"""

from typing import ClassVar

import msgspec

from cache.layout import AttentionKind, CompressedKind, LayerKind, RollingKind
from engine.kernels.compressed import TILE_SCORES
from engine.models.layers.kind import Kind
from engine.models.precision import Precision


class Compression(msgspec.Struct, frozen=True):
    """How a layer pools tokens: beside its window, it attends to one row for each `rate` of them."""

    rate: int
    groups: int  # that a row pools: its own, or the one before it too
    sizes: tuple[int, ...]  # of a row's key for attention, and of any for an indexer that chooses among rows
    index_heads: int = 0
    chosen: int = 0  # the rows that the indexer picks

    @property
    def raw_floats(self) -> int:
        """The floats that a token keeps until it is pooled: its values and gates, for each of its rows."""
        return 2 * self.groups * sum(self.sizes)


class CompressedAttention(Kind, frozen=True):
    """DeepSeek V4's mixer, described only for the plan."""

    label: ClassVar[str] = "compressed attention"
    kv_heads: ClassVar[int] = 1

    heads: int
    head_size: int
    window: int | None
    compression: Compression | None
    first: int = 0  # the oldest position that it sees

    def cache(self, hidden: int, precision: Precision, rollback: int) -> list[LayerKind]:
        """Its sliding window, and with a compression also the tokens that are not pooled yet and the pooled rows."""
        kinds: list[LayerKind] = [AttentionKind(precision.head_bytes(self.head_size), self.window)]
        if pooled := self.compression:
            kinds.append(RollingKind(4 * pooled.raw_floats, pooled.groups * pooled.rate - 1, rollback))
            kinds.append(CompressedKind(sum(map(precision.head_bytes, pooled.sizes)), pooled.rate))
        return kinds

    def row_floats(self, hidden: int) -> int:
        floats = 2 * (self.heads + 1) * self.head_size
        if pooled := self.compression:
            floats += pooled.raw_floats + pooled.index_heads * (pooled.sizes[-1] + 1) + pooled.chosen
        return floats

    def scratch_bytes(self, context: int) -> int:
        """The indexer's scores, for a tile of queries or for only one."""
        pooled = self.compression
        return 4 * max(TILE_SCORES, context // pooled.rate) if pooled and pooled.index_heads else 0
