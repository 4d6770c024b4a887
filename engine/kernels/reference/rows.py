"""Paged rows that only plain torch reads. A layer's part of a block is [row][bytes].

A vector has the cache's dtype. In int8 it ends with its float32 scale.
"""

from dataclasses import dataclass

import torch

from cache.layout import LayerPlace
from cache.views import BlockList
from engine.kernels.batch import Batch, Span


def encode(vectors: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns float32 [rows, size] as the cache's bytes."""
    if dtype != torch.int8:
        return vectors.to(dtype).contiguous().view(torch.uint8)
    scales = vectors.abs().amax(1, keepdim=True) / 127
    return torch.cat([(vectors / scales).nan_to_num().round().to(dtype).view(torch.uint8), scales.view(torch.uint8)], 1)


def decode(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the cache's bytes as float32 [rows, size]."""
    if dtype != torch.int8:
        return data.view(dtype).float()
    scales = data[:, -4:].clone(memory_format=torch.contiguous_format)  # a float must be aligned
    return data[:, :-4].view(dtype) * scales.view(torch.float32)


@dataclass(frozen=True, slots=True)
class PagedRows:
    """Reads and writes a sequence's rows of bytes, across its blocks."""

    place: LayerPlace
    block_rows: int
    row_bytes: int

    def read(self, batch: Batch, span: Span, first: int, end: int) -> torch.Tensor:
        return torch.cat(self._pieces(batch, span, first, end))

    def write(self, batch: Batch, span: Span, first: int, rows: torch.Tensor) -> None:
        pieces = self._pieces(batch, span, first, first + len(rows))
        for piece, part in zip(pieces, torch.split(rows, [len(piece) for piece in pieces]), strict=True):
            piece.copy_(part)

    def _pieces(self, batch: Batch, span: Span, first: int, end: int) -> list[torch.Tensor]:
        """Returns views of the sequence's rows from `first` to `end`, of which there is at least one."""
        table = span.tables[self.place.group]
        block_rows = self.block_rows
        assert isinstance(table, BlockList)
        pieces = []
        for at in range(first - first % block_rows, end, block_rows):
            block = batch.storage.blocks[table.blocks[at // block_rows - table.first]]
            rows = block.narrow(0, self.place.offset, block_rows * self.row_bytes).view(block_rows, self.row_bytes)
            pieces.append(rows[max(0, first - at) : end - at])
        return pieces
