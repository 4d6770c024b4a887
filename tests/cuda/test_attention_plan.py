"""How attention is divided among a GPU's multiprocessors, and the workspace that this takes."""

import random
from itertools import pairwise

import numpy as np

from engine.kernels.cuda.attention_plan import Room, cut_into_tiles, most_items, plan, split_starts
from engine.kernels.cuda.workspace import reserve_bytes

H100 = Room(programs=33, slot_rows=3168)  # for each of 8 KV heads


def tiles_of(spans, group=4, window=None, tile_rows=16):
    widths, starts = np.array(spans, np.int64).reshape(-1, 2).T
    return cut_into_tiles(widths, starts, None, group, window, tile_rows)


def decode_items(histories, room=H100, window=None):
    return plan(tiles_of([(1, history) for history in histories], window=window), 4, window, 16, room)


def parts_of(histories, **options):
    return np.bincount(decode_items(histories, **options)[:, 0]).tolist()


def test_the_reserve_of_a_big_card_is_many_megabytes():
    assert reserve_bytes(132, 32, 8, 128) == 13_180_544
    assert reserve_bytes(1, 4, 4, 64) == 50_816


def test_splits_grow_with_the_root_of_their_position_until_the_window_is_full():
    lengths = dict(zip(split_starts(4, None).tolist(), np.diff(split_starts(4, None)).tolist(), strict=False))
    assert [lengths[start] for start in (0, 1920, 2048, 7936, 8192, 32768)] == [128, 128, 256, 256, 512, 1024]
    assert set(np.diff(split_starts(4, 2048)[:1000])) == {128}
    assert set(np.diff(split_starts(4, 2049)[16:1000])) == {256}


def test_one_user_at_a_long_context_fills_the_device():
    for history in (8000, 33_000, 130_000):
        items = decode_items([history])
        assert (items[:, 3] - items[:, 2]).max() < 1.1 * history / H100.programs


def test_rows_that_fill_the_device_by_themselves_are_left_whole():
    assert parts_of([4000] * 22) == [1] * 22
    assert min(parts_of([4000] * 21)) > 1


def test_a_split_is_never_shared():
    assert parts_of([127]) == [1]
    assert parts_of([128]) == [2]


def test_a_long_row_among_short_ones_takes_their_share():
    assert parts_of([64, 32_000, 64]) == [1, 81, 1]


def test_the_first_part_takes_the_splits_that_find_no_slot():
    items = decode_items([1000], Room(programs=33, slot_rows=12))
    assert items[:, 2:4].tolist() == [[0, 768], [768, 896], [896, 1024]]


def test_the_longest_work_is_launched_first():
    assert decode_items([64, 900, 192], Room(programs=1, slot_rows=0))[:, 0].tolist() == [1, 2, 0]


def test_a_growing_row_needs_a_new_plan_only_in_a_new_split():
    assert tiles_of([(1, 4096)]).same_as(tiles_of([(1, 4351)]))
    assert not tiles_of([(1, 4351)]).same_as(tiles_of([(1, 4352)]))


def test_a_plan_covers_each_row_and_key_once_and_gives_no_slot_twice():
    rng = random.Random(0)
    for _ in range(100):
        widths = rng.choices(rng.choice([[1], [1, 1, 2, 70]]), k=rng.randrange(9))
        spans = [(width, rng.randrange(rng.choice([100, 50_000]))) for width in widths]
        room = Room(programs=rng.choice([0.5, 2, 33, 396]), slot_rows=rng.choice([0, 5, 100, 3168]))
        check_plan(spans, rng.choice([1, 3, 8, 71]), rng.choice([None, 1, 700]), rng.choice([16, 64]), room)


def check_plan(spans, group, window, tile_rows, room):
    items = plan(tiles_of(spans, group, window, tile_rows), group, window, tile_rows, room)
    assert len(items) <= most_items(sum(width for width, _ in spans), group, tile_rows, room)
    tiles = {}
    for span, first_row, low, high, part, parts, first_slot, counter in items.tolist():
        tiles.setdefault((span, first_row, parts, first_slot, counter), []).append((part, low, high))
    wanted = [(span, row) for span, (width, _) in enumerate(spans) for row in range(0, width * group, tile_rows)]
    assert sorted(tile[:2] for tile in tiles) == wanted

    splits = set(pairwise(split_starts(group, window)[:1000].tolist()))
    slots, counters = [], []
    for (span, first_row, parts, first_slot, counter), found in tiles.items():
        width, start = spans[span]
        rows = min(tile_rows, width * group - first_row)
        numbers, lows, highs = zip(*sorted(found), strict=True)
        assert numbers == tuple(range(parts)) and lows[1:] == highs[:-1]
        assert lows[0] <= (max(0, start + first_row // group - window + 1) if window else 0)
        assert highs[-1] > start + (first_row + rows - 1) // group
        assert set(zip(lows[1:], highs[1:], strict=True)) <= splits
        if parts > 1:
            slots += range(first_slot, first_slot + parts * rows)
            counters.append(counter)
    assert len(set(slots)) == len(slots) and all(slot < room.slot_rows for slot in slots)
    assert sorted(counters) == list(range(len(counters))) and len(counters) < room.programs
