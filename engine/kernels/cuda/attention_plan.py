"""Divides a batch's attention among programs. Needs no torch.

A span has a query row for each token and each head of a group, token by token. A tile of these rows reads its keys
once for them all. Keys are cut into splits at absolute positions, whose results are merged in order.

A plan only says who computes which split, so it changes no bit. A tile's first part takes as many splits as it should,
and merges them as it goes. Every further part is one split, since merging two of those first would change the order.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

SPAN_FIELDS = 4  # its first row, its width, its start, and the address that the entry of its block 0 would have
# The span, the tile's first row, the first key and the end, the part and the number of parts, and for a tile of several
# parts, its first row among the slots and its counter.
ITEM_FIELDS = 8
SHORTEST_SPLIT = 128
NO_WINDOW = 1 << 30
_LONGEST_CONTEXT = 1 << 25
_KEYS_PER_ROW = 8  # the least in a first part, which keeps the traffic of its result well below that of its keys
_TOLERATED_EXCESS = 1.5  # a tile is left whole up to this many times a program's fair share of the keys


class Room(NamedTuple):
    """What the device has for each KV head."""

    programs: float  # that run at a time
    slot_rows: int


class Tiles(NamedTuple):
    """A batch's tiles of query rows. This is all that a plan knows of the batch, so it outlives many steps."""

    span: Integers
    first_row: Integers
    rows: Integers
    first_split: Integers
    end_split: Integers

    def same_as(self, other: "Tiles") -> bool:
        return all(own.tobytes() == others.tobytes() for own, others in zip(self, other, strict=True))


def split_growth(group: int) -> int:
    """Returns the factor in `split_starts`. The more rows a token has, the more a split's result costs to merge."""
    return max(8, group)


@cache
def split_starts(group: int, window: int | None) -> Integers:
    """Returns the positions at which splits begin.

    A split's length is the least power of two whose square exceeds `split_growth` times the keys before it. One program
    merges all of a row's splits, so this balances the time that a split takes against the time that the merge does.
    """
    growth = split_growth(group)
    runs = []
    start = 0
    length = SHORTEST_SPLIT
    while start < _LONGEST_CONTEXT:
        outgrown_at = -(-length * length // growth)
        if outgrown_at >= min(window or NO_WINDOW, _LONGEST_CONTEXT):
            outgrown_at = _LONGEST_CONTEXT
        runs.append(np.arange(-(-start // length) * length, outgrown_at, length))
        start = outgrown_at
        length *= 2
    return np.concatenate([*runs, [NO_WINDOW]])


def cut_into_tiles(
    widths: Integers, starts: Integers, reaches: Integers | None, group: int, window: int | None, tile_rows: int
) -> Tiles:
    """Returns the tiles of these spans. `reaches` has the last position that each token sees, if not its own."""
    span, index = _enumerated(-(-widths * group // tile_rows))
    first_row = index * tile_rows
    rows = np.minimum(tile_rows, widths[span] * group - first_row)
    last_token = (first_row + rows - 1) // group
    oldest = np.maximum(0, starts[span] + first_row // group - (window or NO_WINDOW) + 1)
    latest = starts[span] + last_token if reaches is None else reaches[_offsets(widths)[span] + last_token]
    bounds = split_starts(group, window)
    return Tiles(span, first_row, rows, bounds.searchsorted(oldest, "right") - 1, bounds.searchsorted(latest, "right"))


def most_items(tokens: int, group: int, tile_rows: int, room: Room) -> int:
    """Returns the most items in a plan for any batch of up to so many tokens."""
    return tokens * -(-group // tile_rows) + room.slot_rows // min(group, tile_rows)


def plan(tiles: Tiles, group: int, window: int | None, tile_rows: int, room: Room) -> Integers:
    """Returns the items, as [items, ITEM_FIELDS]. The longest come first, so that short ones fill the gaps."""
    bounds = split_starts(group, window)
    first_keys = bounds[tiles.first_split]
    keys = bounds[tiles.end_split] - first_keys
    share = np.maximum(int(keys.sum() / room.programs) + 1, _KEYS_PER_ROW * tiles.rows)
    second_part = np.maximum(bounds.searchsorted(first_keys + share, "right") - 1, tiles.first_split + 1)
    parts = np.where(keys > _TOLERATED_EXCESS * share, 1 + tiles.end_split - second_part, 1)

    slot_rows = np.maximum(tiles.rows, min(group, tile_rows))  # of each part. `most_items` counts on this least.
    wanted = (parts * slot_rows)[parts > 1].sum()
    if wanted > room.slot_rows:  # the first parts take more
        parts = np.maximum(1, parts * room.slot_rows // wanted)
    several = parts > 1  # a tile of one part writes its result directly
    first_slots = _offsets(np.where(several, parts * slot_rows, 0))
    counters = _offsets(several)

    tile, part = _enumerated(parts)
    end_split = (tiles.end_split - parts + 1)[tile] + part
    low = np.where(part == 0, first_keys[tile], bounds[end_split - 1])
    high = bounds[end_split]
    fields = tiles.span[tile], tiles.first_row[tile], low, high, part, parts[tile], first_slots[tile], counters[tile]
    return np.stack(fields, axis=1)[np.argsort(low - high, kind="stable")]


def _offsets(counts: Integers | NDArray[np.bool]) -> Integers:
    """Returns where each run begins, when runs of these lengths lie end to end."""
    offsets: Integers = counts.cumsum(dtype=np.int64) - counts
    return offsets


def _enumerated(counts: Integers) -> tuple[Integers, Integers]:
    """Returns, for each member of runs of these lengths, its run and its index in that."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - _offsets(counts)[run]
