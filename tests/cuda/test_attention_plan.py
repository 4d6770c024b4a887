"""How attention is divided among a GPU's multiprocessors, and the workspace that this takes."""

import random
from collections import Counter

from engine.kernels.cuda.attention_plan import Demand, most_decode_items, plan, rough_history, tile_rows
from engine.kernels.cuda.workspace import reserve_bytes


def splits_of(histories, slots=49, window=None):
    """An H100's 132 multiprocessors have 49 slots for each of 8 KV heads."""
    items = plan(Demand(tuple((1, history) for history in histories), 4, window, 16, slots))
    return [Counter(item.span for item in items)[span] for span in range(len(histories))]


def test_the_reserve_of_a_big_card_is_many_megabytes():
    assert reserve_bytes(132, 32, 8, 128) == 13_079_168
    assert reserve_bytes(1, 4, 4, 64) == 50_048


def test_rows_are_split_until_the_device_is_full_and_no_further():
    assert splits_of([100_000]) == [49]
    assert splits_of([4096] * 24) == [2] * 24
    assert splits_of([4096] * 25) == [1] * 25


def test_a_split_is_never_tiny():
    assert splits_of([254]) == [1]
    assert splits_of([255]) == [2]
    assert splits_of([100_000], window=512) == [4]


def test_a_long_row_among_short_ones_takes_their_share():
    assert splits_of([64, 32_000, 64]) == [1, 48, 1]


def test_the_longest_work_is_launched_first():
    assert [item.span for item in plan(Demand(((1, 64), (1, 900), (1, 192)), 4, None, 16, 0))] == [1, 2, 0]


def test_a_growing_row_seldom_needs_a_new_plan():
    assert len({rough_history(start, None) for start in range(4096, 8192)}) == 8
    assert len({rough_history(start, 1024) for start in range(1024, 8192)}) == 1


def test_a_plan_covers_each_row_once_and_gives_no_slot_twice():
    rng = random.Random(0)
    for _ in range(100):
        widths = rng.choices(rng.choice([[1], [1, 1, 2, 70]]), k=rng.randrange(9))
        spans = [(width, rng.randrange(rng.choice([100, 50_000]))) for width in widths]
        check_plan(spans, rng.choice([1, 3, 8, 71]), rng.choice([None, 1, 700]), rng.choice([0, 1, 2, 49, 396]))


def check_plan(spans, group, window, slots):
    widest = max((width for width, _ in spans), default=1)
    demand = Demand(tuple(spans), group, window, tile_rows(widest, group), slots)
    items = plan(demand)
    tiles = {}
    for item in items:
        tiles.setdefault((item.span, item.first_row, item.splits, item.first_slot), []).append(item.split)
    assert all(found == list(range(splits)) for (_, _, splits, _), found in tiles.items())
    covered = [(span, row) for span, first, _, _ in tiles for row in range(first, first + demand.tile_rows)]
    rows = [(span, row) for span, (width, _) in enumerate(spans) for row in range(width * group)]
    assert sorted(pair for pair in covered if pair[1] < spans[pair[0]][0] * group) == rows
    used = [item.first_slot + item.split for item in items if item.splits > 1]
    assert len(set(used)) == len(used) and all(slot < slots for slot in used)
    assert widest > 1 or len(items) <= most_decode_items(len(spans), demand)
