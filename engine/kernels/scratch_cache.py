"""Blocks for attention over whole inputs that nothing follows. Each layer overwrites those of the one before."""

from collections.abc import Sequence

import torch

from cache.layout import BLOCK_TOKENS, LayerPlace, blocks_for
from cache.storage import SlabStorage
from cache.views import BlockList
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import AttentionLayer

PLACE = LayerPlace(0, 0)


def whole_attention(heads: int, kv_heads: int, head_size: int, scale: float, dtype: torch.dtype) -> AttentionLayer:
    """Returns a layer in which every token sees all of its input."""
    return AttentionLayer(heads, kv_heads, head_size, scale, dtype, PLACE, both_ways=True)


class ScratchCache:
    """Blocks outside the pool, for the keys and values of an encoder or a vision tower. It grows as needed."""

    def __init__(self, token_bytes: int) -> None:
        self._storage = SlabStorage(BLOCK_TOKENS * token_bytes)

    def batch(self, inputs: Sequence[list[int]], both_ways: bool) -> Batch:
        """Returns a batch of whole inputs, each with blocks of its own."""
        spans = []
        used = 0
        for tokens in inputs:
            blocks = list(range(used, used + blocks_for(len(tokens))))
            used += len(blocks)
            together = (range(len(tokens)),) if both_ways else ()
            spans.append(Span(tokens, 0, [BlockList(0, blocks)], together=together))
        lacking = used - len(self._storage.blocks)
        if lacking > 0 and not self._storage.grow(lacking, insist=True):
            raise MemoryError(f"the system has no memory for the keys and values of {used * BLOCK_TOKENS} tokens")
        return Batch(spans, self._storage)
