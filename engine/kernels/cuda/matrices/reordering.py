"""Puts rows into the order of an act-order matrix's columns, once, so that no tile of its product has to."""

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.matrices.elements import pointer
from engine.kernels.cuda.matrices.grouping import Groups
from engine.kernels.cuda.matrices.packed import PackedLayout
from engine.kernels.interface import Norm

_BLOCK = 1024


def reordered(x: torch.Tensor, order: torch.Tensor, norm: Norm | None, dtype: torch.dtype) -> torch.Tensor:
    """Returns the rows with their inputs in this order, in `dtype`. An RMS norm comes first, in the same launch."""
    rows, size = x.shape
    out = x.new_empty(x.shape, dtype=dtype)
    block = _BLOCK if norm is None else triton.next_power_of_2(size)  # a norm needs the whole row
    reorder[rows, triton.cdiv(size, block)](
        x=x,
        order=order,
        weight=None if norm is None else norm.weight,
        out=out,
        eps=0.0 if norm is None else float(norm.eps),
        size=size,
        block=block,
        num_warps=max(1, min(16, block // 256)),
    )
    return out


def reordered_in_groups(
    x: torch.Tensor, addresses: torch.Tensor, layout: PackedLayout, groups: Groups, share: int, dtype: torch.dtype
) -> torch.Tensor:
    """Returns `share` rows for each of `x`, each in the order of its own matrix. One that has none is not written."""
    out = x.new_empty((len(x) * share, layout.inputs), dtype=dtype)
    reorder_groups[len(groups.tiles), groups.tile_rows, triton.cdiv(layout.inputs, _BLOCK)](
        x=x,
        out=out,
        matrices=addresses,
        tiles=groups.tiles,
        rows=groups.order,
        x_stride=x.stride(0),
        share=share,
        order_at=layout.order_at,
        size=layout.inputs,
        block=_BLOCK,
    )
    return out


@triton.jit
def reorder(x, order, weight, out, eps, size: tl.constexpr, block: tl.constexpr):
    """Writes some columns of one row. With a norm's `weight`, they are all of them."""
    start = tl.program_id(0).to(tl.int64) * size
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < size
    sources = tl.load(order + columns, inside, 0)
    row = tl.load(x + start + sources, inside, 0.0).to(tl.float32)
    if weight is not None:
        row = row * tl.rsqrt(tl.sum(row * row, 0) / size + eps) * tl.load(weight + sources, inside, 0.0)
    tl.store(out + start + columns, row.to(out.dtype.element_ty), inside)


@triton.jit
def reorder_groups(
    x,
    out,
    matrices,
    tiles,
    rows,
    x_stride,
    share: tl.constexpr,
    order_at: tl.constexpr,
    size: tl.constexpr,
    block: tl.constexpr,
):
    """Writes some columns of one row of one tile. `tiles` and `rows` are a `Groups`."""
    tile = tiles + 3 * tl.program_id(0)
    place = tl.load(tile + 1) + tl.program_id(1)
    base = tl.load(matrices + tl.load(tile), place < tl.load(tile + 2), 0)
    if base == 0:  # the tile has no such row, or its matrix has another layout
        return
    row = place.to(tl.int64)
    if rows is not None:
        row = tl.load(rows + place).to(tl.int64)
    columns = tl.program_id(2) * block + tl.arange(0, block)
    inside = columns < size
    sources = tl.load(pointer(base + order_at, tl.int32) + columns, inside, 0)
    values = tl.load(x + row // share * x_stride + sources, inside, 0.0)
    tl.store(out + row * size + columns, values.to(out.dtype.element_ty), inside)
