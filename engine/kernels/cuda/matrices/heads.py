"""A matrix for each head, as latent attention has. Each head of each row is a row of a grouped product."""

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.card import Card
from engine.kernels.cuda.matrices.grouping import Groups, tile_rows_for
from engine.kernels.cuda.matrices.linear import stacked
from engine.kernels.cuda.matrices.products import highest_tile
from engine.kernels.interface import Linear


class CudaHeadLinear:
    """A `HeadLinear` on the GPU, in two launches: one groups and rotates the heads, and one multiplies them."""

    def __init__(self, card: Card, heads: list[Linear], rotary: int, paired: bool) -> None:
        self._stack, first = stacked(heads)
        self._heads = len(heads)
        self._outputs = first.outputs
        self._highest_tile = highest_tile(card, first.dtype)
        self._rotary = rotary
        self._paired = paired

    def __call__(self, x: torch.Tensor, rotation: torch.Tensor | None = None) -> torch.Tensor:
        rows = len(x)
        out = x.new_empty((rows, self._heads * (self._outputs + self._rotary)), dtype=torch.float32)
        if not rows:
            return out
        head_inputs = x.reshape(rows * self._heads, -1)
        head_results = out.view(rows * self._heads, -1)
        groups = self._group_and_rotate(head_inputs, rotation, head_results)
        inputs = head_inputs.shape[1] - self._rotary
        self._stack(head_inputs[:, :inputs], groups, out=head_results[:, : self._outputs])
        return out

    def _group_and_rotate(self, x: torch.Tensor, rotation: torch.Tensor | None, out: torch.Tensor) -> Groups:
        """Returns the heads' groups, and writes their rotated parts to the last columns of `out`."""
        rows = len(x) // self._heads
        tile_rows = tile_rows_for(len(x), self._heads, self._highest_tile)
        tiles = x.new_empty((self._heads * triton.cdiv(rows, tile_rows), 3), dtype=torch.int32)
        order = x.new_empty(len(x), dtype=torch.int32)
        group_and_rotate_heads[(rows,)](
            x,
            rotation,
            out,
            tiles,
            order,
            rows,
            tile_rows,
            heads=self._heads,
            x_size=x.shape[1],
            out_size=out.shape[1],
            pairs=self._rotary // 2,
            paired=self._paired,
            head_block=triton.next_power_of_2(self._heads),
            pair_block=triton.next_power_of_2(max(1, self._rotary // 2)),
        )
        return Groups(tiles, order, tile_rows)


@triton.jit(do_not_specialize=["rows", "tile_rows"])
def group_and_rotate_heads(
    x,
    rotation,
    out,
    tiles,
    order,
    rows,
    tile_rows,
    heads: tl.constexpr,
    x_size: tl.constexpr,
    out_size: tl.constexpr,
    pairs: tl.constexpr,
    paired: tl.constexpr,
    head_block: tl.constexpr,
    pair_block: tl.constexpr,
):
    """Lists one row's heads in `order`, writes the tiles that begin with them, and rotates their last columns."""
    row = tl.program_id(0)
    head = tl.arange(0, head_block)
    exists = head < heads
    own = row * heads + head
    places = head * rows + row
    tl.store(order + places, own, exists)
    tile = tiles + 3 * (head * ((rows + tile_rows - 1) // tile_rows) + row // tile_rows)
    begins = exists & (row % tile_rows == 0)
    tl.store(tile, head, begins)
    tl.store(tile + 1, places, begins)
    tl.store(tile + 2, (head + 1) * rows, begins)

    if rotation is not None:
        pair = tl.arange(0, pair_block)[None, :]
        wanted = exists[:, None] & (pair < pairs)
        cos = tl.load(rotation + row * 2 * pairs + pair, pair < pairs, 0.0)
        sin = tl.load(rotation + row * 2 * pairs + pairs + pair, pair < pairs, 0.0)
        ends = own.to(tl.int64)[:, None] + 1
        source = x + ends * x_size - 2 * pairs
        if paired:
            low_at = source + 2 * pair
            high_at = low_at + 1
        else:
            low_at = source + pair
            high_at = low_at + pairs
        low = tl.load(low_at, wanted, 0.0).to(tl.float32)
        high = tl.load(high_at, wanted, 0.0).to(tl.float32)
        target = out + ends * out_size - 2 * pairs + pair
        tl.store(target, low * cos - high * sin, wanted)
        tl.store(target + pairs, high * cos + low * sin, wanted)
