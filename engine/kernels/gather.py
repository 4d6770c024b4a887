"""The format of keys and values in a block, and attention that gathers them into plain tensors first.

A layer's part of a block is [kv_heads][values, keys]. Values are [token][dimension]. Keys are
[dimension / P][token][P], which is a panel of the matrix kernel: P is 2 for bfloat16 and 1 otherwise.
"""

import torch

from cache.layout import BLOCK_TOKENS, blocks_for
from engine.kernels.batch import Batch
from engine.kernels.interface import AttentionLayer


def _views(block: torch.Tensor, layer: AttentionLayer) -> tuple[torch.Tensor, torch.Tensor]:
    """A block's keys and values, both as [token, kv_heads, head_size / P, P]."""
    pair = 2 if layer.dtype == torch.bfloat16 else 1
    size = layer.kv_heads * 2 * BLOCK_TOKENS * layer.head_size * layer.dtype.itemsize
    values, keys = block.narrow(0, layer.place.offset, size).view(layer.dtype).view(layer.kv_heads, 2, -1).unbind(1)
    return (
        keys.unflatten(1, (-1, BLOCK_TOKENS, pair)).permute(2, 0, 1, 3),
        values.unflatten(1, (BLOCK_TOKENS, -1, pair)).transpose(0, 1),
    )


def _pieces(
    layer: AttentionLayer, batch: Batch, origin: int, start: int, end: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the keys and values from position `start` to `end`, one pair for each block."""
    pieces = []
    table = batch.pages(layer.place.group).blocks
    for index in range(start // BLOCK_TOKENS, blocks_for(end)):
        keys, values = _views(batch.storage.blocks[int(table[origin + index])], layer)
        part = slice(max(0, start - index * BLOCK_TOKENS), end - index * BLOCK_TOKENS)
        pieces.append((keys[part], values[part]))
    return pieces


def store(keys: torch.Tensor, values: torch.Tensor, layer: AttentionLayer, batch: Batch) -> None:
    for row, width, start, origin in batch.pages(layer.place.group).spans.tolist():
        for key_piece, value_piece in _pieces(layer, batch, origin, start, start + width):
            rows = slice(row, row + len(key_piece))
            key_piece.copy_(keys[rows].reshape(key_piece.shape))
            value_piece.copy_(values[rows].reshape(value_piece.shape))
            row = rows.stop


def gather_attention(qkv: torch.Tensor, layer: AttentionLayer, batch: Batch) -> torch.Tensor:
    queries = qkv.view(len(qkv), -1, layer.head_size)[:, : layer.heads]
    outputs = []
    for row, width, start, origin in batch.pages(layer.place.group).spans.tolist():
        end = start + width
        window = layer.window or end
        oldest = max(0, start - window + 1)
        keys, values = (
            torch.cat(pieces).flatten(2).transpose(0, 1).float()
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
