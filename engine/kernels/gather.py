"""The format of keys and values in a block, and attention that gathers them into plain tensors first.

A layer's part of a block is [kv_heads][values, keys]. Values are [token][dimension]. Keys are
[dimension / P][token][P], which is a panel of the matrix kernel: P is 2 for bfloat16 and 1 otherwise. In an int8
cache each head ends with a float32 scale for each token: those of the values, then those of the keys.
"""

from typing import NamedTuple

import torch

from cache.layout import BLOCK_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.interface import AttentionLayer


class _Piece(NamedTuple):
    """A view of some tokens' keys or values in one block."""

    data: torch.Tensor  # [token, kv_heads, head_size / P, P]
    scales: torch.Tensor | None  # [token, kv_heads, 1, 1]

    def read(self) -> torch.Tensor:
        return self.data.float() if self.scales is None else self.data * self.scales

    def write(self, rows: torch.Tensor) -> None:
        rows = rows.reshape(self.data.shape)
        if self.scales is not None:
            self.scales.copy_(rows.abs().amax((2, 3), keepdim=True) / 127)
            rows = (rows / self.scales).nan_to_num().round()
        self.data.copy_(rows)


def _views(block: torch.Tensor, layer: AttentionLayer, tokens: slice) -> tuple[_Piece, _Piece]:
    pair, scaled = 2 if layer.dtype == torch.bfloat16 else 1, layer.dtype == torch.int8
    data_bytes = 2 * BLOCK_TOKENS * layer.head_size * layer.dtype.itemsize
    size = layer.kv_heads * (data_bytes + scaled * 2 * BLOCK_TOKENS * 4)
    heads = block.narrow(0, layer.place.offset, size).view(layer.kv_heads, -1)
    values, keys = heads[:, :data_bytes].view(layer.dtype).chunk(2, dim=1)
    value_scales = key_scales = None
    if scaled:
        value_scales, key_scales = (
            x[tokens, :, None, None] for x in heads[:, data_bytes:].view(torch.float32).T.chunk(2)
        )
    return (
        _Piece(torch.unflatten(keys, 1, (-1, BLOCK_TOKENS, pair)).permute(2, 0, 1, 3)[tokens], key_scales),
        _Piece(torch.unflatten(values, 1, (BLOCK_TOKENS, -1, pair)).transpose(0, 1)[tokens], value_scales),
    )


def _pieces(layer: AttentionLayer, batch: Batch, origin: int, start: int, end: int) -> list[tuple[_Piece, _Piece]]:
    """The keys and values from position `start` to `end`, one pair for each block."""
    table = batch.pages(layer.place.group).blocks
    return [
        _views(
            batch.storage.blocks[int(table[origin + at // BLOCK_TOKENS])], layer, slice(max(0, start - at), end - at)
        )
        for at in range(start - start % BLOCK_TOKENS, end, BLOCK_TOKENS)
    ]


def store(keys: torch.Tensor, values: torch.Tensor, layer: AttentionLayer, batch: Batch) -> None:
    for row, width, start, origin in batch.pages(layer.place.group).spans.tolist():
        for key_piece, value_piece in _pieces(layer, batch, origin, start, start + width):
            rows = slice(row, row + len(key_piece.data))
            key_piece.write(keys[rows])
            value_piece.write(values[rows])
            row = rows.stop


def gather_attention(qkv: torch.Tensor, layer: AttentionLayer, batch: Batch) -> torch.Tensor:
    queries = qkv.view(len(qkv), -1, layer.head_size)[:, : layer.heads]
    outputs = []
    for row, width, start, origin in batch.pages(layer.place.group).spans.tolist():
        end = start + width
        window = layer.window or end
        oldest = max(0, start - window + 1)
        keys, values = (
            torch.cat([piece.read() for piece in pieces]).flatten(2).transpose(0, 1)
            for pieces in zip(*_pieces(layer, batch, origin, oldest, end), strict=True)
        )
        distance = torch.arange(start, end)[:, None] - torch.arange(oldest, end)
        visible = (distance >= 0) & (distance < window)
        output = _attend(queries[row : row + width].transpose(0, 1), keys, values, visible, layer)
        outputs.append(output.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor, layer: AttentionLayer
) -> torch.Tensor:
    """All of [heads, tokens, head_size]."""
    if layer.softcap is None:
        return torch.nn.functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=layer.scale, enable_gqa=True
        )[0]
    keys, values = (x.repeat_interleave(layer.heads // layer.kv_heads, dim=0) for x in (keys, values))
    scores = torch.tanh(queries @ keys.mT * (layer.scale / layer.softcap)) * layer.softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values
