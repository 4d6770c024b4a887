"""Sorts rows by the matrix that each is multiplied by, and cuts them into tiles. Nothing here waits for the device."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

FEW_ROWS = 16  # in a tile
_MANY_ROWS = 64
_BLOCK = 1024


class Groups(NamedTuple):
    """Rows, sorted by their matrices and cut into tiles. Both tensors are int32, and their shapes depend on no value.

    A tile is a matrix, its first place in `order`, and the place at which that matrix's rows end. It has up to
    `tile_rows` of them, and a spare tile has none.
    """

    tiles: torch.Tensor  # [tiles, 3]
    order: torch.Tensor | None  # the row at each place, or None where each row is at its own
    tile_rows: int


def tile_rows_for(rows: int, matrices: int, highest: int) -> int:
    """Returns the rows in a tile, of which there may be up to `highest`.

    A higher tile unpacks each weight for more rows, but a matrix's last tile is on average half empty.
    """
    average = rows // matrices
    if average >= highest:
        return highest
    return _MANY_ROWS if average >= _MANY_ROWS // 2 else FEW_ROWS


def most_tiles(rows: int, matrices: int, tile_rows: int) -> int:
    """Returns a number of tiles that is enough however the rows are shared among the matrices."""
    return min(rows, rows // tile_rows + matrices)


def grouped(matrices: torch.Tensor, count: int, highest_tile: int) -> Groups:
    """Sorts rows by their matrices in one launch, given the index of each row's, which is an int32 below `count`."""
    rows = len(matrices)
    tile_rows = tile_rows_for(rows, count, highest_tile)
    tiles = matrices.new_empty((most_tiles(rows, count, tile_rows), 3))
    order = matrices.new_empty(rows)
    group_rows[(count,)](matrices, tiles, order, matrices.stride(0), rows, len(tiles), tile_rows, _BLOCK)
    return Groups(tiles, order, tile_rows)


@triton.jit(do_not_specialize=["stride", "rows", "tile_count", "tile_rows"])
def group_rows(matrices, tiles, order, stride, rows, tile_count, tile_rows, block: tl.constexpr):
    """Lists the rows of one matrix in `order`, after those of all lower matrices, and writes its tiles.

    No program waits for another, since each counts the rows that come before its own.
    """
    matrix = tl.program_id(0)
    lanes = tl.arange(0, block)
    lower = tl.full([block], 0, tl.int32)
    for start in range(0, rows, block):
        found = tl.load(matrices + (start + lanes) * stride, start + lanes < rows, matrix)
        lower += (found < matrix).to(tl.int32)
    first = tl.sum(lower, 0)

    end = first
    for start in range(0, rows, block):
        own = tl.load(matrices + (start + lanes) * stride, start + lanes < rows, -1) == matrix
        ones = own.to(tl.int32)
        tl.store(order + end + tl.cumsum(ones, 0) - 1, start + lanes, own)
        end += tl.sum(ones, 0)

    # Its share of the tiles follows from its places alone, and ends where the next matrix's begins. It is either a
    # tile for each row, or one for each `tile_rows` places and one more. Those that it does not need are spare.
    one_each = tile_count == rows
    first_tile = tl.where(one_each, first, first // tile_rows + matrix)
    end_tile = tl.where(one_each, end, end // tile_rows + matrix + 1)
    for start in range(first_tile, end_tile, block):
        tile = start + lanes
        wanted = tile < end_tile
        tl.store(tiles + 3 * tile, matrix, wanted)
        tl.store(tiles + 3 * tile + 1, first + (tile - first_tile) * tile_rows, wanted)
        tl.store(tiles + 3 * tile + 2, end, wanted)
