"""Divides a batch's attention among programs. Needs no torch.

A span has a query row for each token and each head of a group, token by token. A tile of these rows reads its keys
once for them all, in one piece or in several splits. A plan says how many splits there are, and the kernel works out
where they lie from the step's real lengths. So lengths only steer the balance, and a plan outlives many steps.
"""

from collections.abc import Iterable
from typing import NamedTuple

from engine.kernels.cuda.workspace import NARROW_TILE, WIDE_TILE

_KEYS_PER_ROW = 8  # the least in a split, which keeps the traffic of its result well below that of its keys


class Demand(NamedTuple):
    """All that a plan depends on."""

    spans: tuple[tuple[int, int], ...]  # each one's width, and about how many earlier tokens it sees
    group: int  # query heads for each KV head
    window: int | None
    tile_rows: int
    slots: int  # for each KV head: as many splits as fill the device and fit in the workspace


class Item(NamedTuple):
    """The work of one program for each KV head."""

    span: int
    first_row: int
    split: int
    splits: int  # 0 marks padding
    first_slot: int  # of the tile's splits


class _Tile(NamedTuple):
    keys: int  # about how many it reads
    span: int
    first_row: int


def tile_rows(widest: int, group: int, heavy: bool = False) -> int:
    """Returns the query rows in a tile, given the widest span.

    A wide tile of `heavy` rows, in float32 or of very large heads, would overflow registers and shared memory.
    """
    return NARROW_TILE if heavy or widest * group <= NARROW_TILE else WIDE_TILE


def rough_history(start: int, window: int | None) -> int:
    """Returns how many earlier tokens a span sees, rounded down so that it seldom changes.

    It is short by at most an eighth, or 64 tokens.
    """
    history = start if window is None else min(start, window - 1)
    return history - history % max(64, (1 << history.bit_length()) // 16)


def most_decode_items(rows: int, demand: Demand) -> int:
    """Returns the most items in a plan for any batch of up to `rows` one-token spans."""
    return rows * -(-demand.group // demand.tile_rows) + max(0, demand.slots - 1)


def plan(demand: Demand) -> list[Item]:
    """Divides the tiles into splits, each in proportion to its keys.

    The longest pieces come first, so that short ones fill the gaps.
    """
    tiles = list(_tiles(demand))
    total = sum(tile.keys for tile in tiles)
    least = _KEYS_PER_ROW * demand.tile_rows
    splits_of = {tile: max(1, min(tile.keys * demand.slots // total, tile.keys // least)) for tile in tiles}
    items: list[Item] = []
    slot = 0
    for tile in sorted(tiles, key=lambda tile: -tile.keys // splits_of[tile]):
        splits = splits_of[tile]
        items += (Item(tile.span, tile.first_row, split, splits, slot) for split in range(splits))
        if splits > 1:  # an unsplit tile writes its result directly
            slot += splits
    return items


def _tiles(demand: Demand) -> Iterable[_Tile]:
    for span, (width, history) in enumerate(demand.spans):
        for first_row in range(0, width * demand.group, demand.tile_rows):
            first = first_row // demand.group
            end = min(width, -(-(first_row + demand.tile_rows) // demand.group))
            seen = history + first if demand.window is None else min(history + first, demand.window - 1)
            yield _Tile(seen + end - first, span, first_row)
