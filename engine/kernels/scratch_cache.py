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
    """Every token sees all of its input."""
    return AttentionLayer(heads, kv_heads, head_size, scale, dtype, PLACE, both_ways=True)


class ScratchCache:
    def __init__(self, token_bytes: int) -> None:
        self._storage = SlabStorage(BLOCK_TOKENS * token_bytes)

    def batch(self, inputs: Sequence[list[int]], both_ways: bool) -> Batch:
        spans, used = [], 0
        for tokens in inputs:
            table = BlockList(0, list(range(used, used := used + blocks_for(len(tokens)))))
            spans.append(Span(tokens, 0, [table], together=(range(len(tokens)),) * both_ways))
        if (more := used - len(self._storage.blocks)) > 0 and not self._storage.grow(more, insist=True):
            raise MemoryError(f"the system has no memory for the keys and values of {used * BLOCK_TOKENS} tokens")
        return Batch(spans, self._storage)
