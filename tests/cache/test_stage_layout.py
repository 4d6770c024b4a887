"""The groups of a model that is cut into stages."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from cache.layout import AttentionKind, RecurrentKind, RollingKind, lay_out
from cache.stage_layout import lay_out_stages

FULL, SLIDING = AttentionKind(64), AttentionKind(128, window=40)
KINDS = [FULL, SLIDING, RollingKind(100, 2, 3), RecurrentKind(30_000, 3)]


def test_a_stage_with_many_layers_of_one_kind_gets_more_groups_and_not_a_larger_part():
    sliding = AttentionKind(64, window=40)
    runs = [range(4), range(4, 6)]
    layout = lay_out_stages([sliding, sliding, sliding, FULL, sliding, FULL], runs, context=65536, step_tokens=32)
    assert [layout.only(run).block_bytes for run in runs] == [32 * 64, 32 * 64]
    assert [group.layers for group in layout.groups] == [(0, 4), (1,), (2,), (3, 5)]


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(KINDS), min_size=2, max_size=14), st.data())
def test_each_stages_layers_lie_apart_within_its_part_of_the_blocks(kinds, data):
    cuts = data.draw(st.lists(st.integers(0, len(kinds)), min_size=1, max_size=3))
    runs = [range(first, end) for first, end in pairwise([0, *sorted(cuts), len(kinds)])]
    layout = lay_out_stages(kinds, runs, context=4096, step_tokens=32)
    assert sorted(layer for group in layout.groups for layer in group.layers) == list(range(len(kinds)))
    assert layout.block_bytes == sum(layout.only(run).block_bytes for run in runs)
    for run in runs:
        part = layout.only(run)
        ends = {}
        for layer in run:
            kind, place = part.layer(layer)
            assert (type(kind), kind.layer_bytes) == (type(kinds[layer]), kinds[layer].layer_bytes)
            assert place.offset >= ends.get(place.group, 0) and place.offset % 64 == 0
            ends[place.group] = place.offset + kind.layer_bytes
            assert ends[place.group] <= part.block_bytes * getattr(kind, "blocks", 1)


def test_one_stage_has_the_layout_of_the_whole():
    assert lay_out_stages(KINDS, [range(4)], 4096, 32) == lay_out(KINDS, 4096, 32)
