from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cache.layout import AttentionKind, LayerPlace, lay_out

NARROW, WIDE = AttentionKind(token_bytes=128), AttentionKind(token_bytes=256)


def test_like_layers_share_one_block_without_padding():
    layout = lay_out([NARROW] * 3, context=1000, step_tokens=64)
    assert (layout.block_bytes, layout.least_blocks, layout.padding_share(1000)) == (12_288, 1, 0)
    assert [layout.layer(i)[1] for i in range(3)] == [LayerPlace(0, 0), LayerPlace(0, 4096), LayerPlace(0, 8192)]


def test_unlike_layers_are_split_into_groups_of_equal_bytes():
    layout = lay_out([NARROW, NARROW, WIDE, NARROW, NARROW], context=1000, step_tokens=64)
    assert [group.layers for group in layout.groups] == [(0, 1), (3, 4), (2,)]
    assert (layout.block_bytes, layout.least_blocks, layout.padding_share(1000)) == (8192, 3, 0)


def test_a_little_padding_is_accepted_for_fewer_groups():
    layout = lay_out([NARROW] * 21 + [WIDE] * 10, context=1000, step_tokens=64)
    assert [layout.padding_bytes(group) for group in layout.groups] == [0, 4096]
    assert layout.padding_share(1000) == pytest.approx(1 / 42)


@pytest.mark.parametrize(("tokens", "blocks"), [(1, 2), (32, 2), (33, 4)])
def test_a_sequence_holds_whole_blocks_in_every_group(tokens, blocks):
    assert lay_out([NARROW, NARROW, WIDE], context=1000, step_tokens=64).peak_blocks(tokens) == blocks


@pytest.mark.parametrize(("blocks", "tokens"), [(1, 0), (2, 32), (3, 32), (4, 64), (7, 96), (8, 100), (99, 100)])
def test_the_longest_sequence_is_bound_by_the_pool_and_by_the_limit(blocks, tokens):
    assert lay_out([NARROW, NARROW, WIDE], context=1000, step_tokens=64).longest_sequence(blocks, 100) == tokens


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from([3, 50, 128, 256, 1000]).map(AttentionKind), min_size=1, max_size=24))
def test_every_layer_has_its_own_aligned_place_inside_a_block(kinds):
    layout = lay_out(kinds, context=1000, step_tokens=64)
    assert sorted(layer for group in layout.groups for layer in group.layers) == list(range(len(kinds)))
    for index, group in enumerate(layout.groups):
        places = [layout.layer(layer)[1] for layer in group.layers]
        assert all(kinds[layer] == group.kind for layer in group.layers)
        assert all(place.group == index and place.offset % 64 == 0 for place in places)
        edges = [*sorted(place.offset for place in places), layout.block_bytes]
        assert all(end - start >= group.kind.layer_bytes for start, end in pairwise(edges))
