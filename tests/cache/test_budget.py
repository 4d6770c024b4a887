import pytest

from cache.budget import SlabSize, resolve_budget, resolve_slab
from cache.layout import AttentionKind, CacheLayout, LayerGroup

KIND = AttentionKind(token_bytes=32)
MIB = 1_048_576


def layout(block_bytes, groups=1):
    return CacheLayout(tuple(LayerGroup(KIND, (i,)) for i in range(groups)), block_bytes, step_tokens=512)


@pytest.mark.parametrize(("size", "blocks"), [(0, None), (1299, None), (1300, 1), (2299, 1), (2300, 2)])
def test_the_reserve_is_paid_first_and_only_whole_blocks_count(size, blocks):
    budget = resolve_budget(size, room_bytes=10**9, reserve_bytes=300, layout=layout(1000))
    assert (budget.directive, budget.budget_bytes, budget.minimum_bytes) == ("bytes", size, 1300)
    assert (budget.blocks, budget.zero_blocks) == (blocks, blocks is None)


@pytest.mark.parametrize(("size", "blocks"), [(1300, None), (3299, None), (3300, 3), (4300, 4)])
def test_fewer_blocks_than_layer_groups_count_as_zero(size, blocks):
    budget = resolve_budget(size, room_bytes=0, reserve_bytes=300, layout=layout(1000, groups=3))
    assert (budget.blocks, budget.minimum_bytes) == (blocks, 3300)


@pytest.mark.parametrize(("room", "size", "blocks"), [(-(10**10), 0, None), (1299, 1299, None), (1300, 1300, 1)])
def test_auto_takes_the_room_that_is_left_and_never_less_than_nothing(room, size, blocks):
    budget = resolve_budget("auto", room, reserve_bytes=300, layout=layout(1000))
    assert (budget.directive, budget.budget_bytes, budget.blocks) == ("auto", size, blocks)
    assert budget.zero_blocks == (blocks is None)


def test_none_is_unbounded_by_choice_even_without_room():
    budget = resolve_budget("none", room_bytes=-1, reserve_bytes=300, layout=layout(1000))
    assert (budget.directive, budget.budget_bytes, budget.blocks, budget.zero_blocks) == ("none", None, None, False)


@pytest.mark.parametrize(
    ("block_bytes", "context", "blocks", "slab"),
    [
        pytest.param(MIB, 33, None, 20, id="a full batch"),
        pytest.param(MIB, 33, 19, 19, id="the pool"),
        pytest.param(MIB, 8192, 1000, 256, id="256 MiB"),
        pytest.param(MIB + 1, 8192, None, 255, id="under 256 MiB"),
        pytest.param(300 * MIB, 8192, None, 1, id="one huge block"),
    ],
)
def test_a_derived_slab_stops_at_its_tightest_bound(block_bytes, context, blocks, slab):
    assert resolve_slab(None, layout(block_bytes), context, sequences=10, blocks=blocks) == SlabSize(slab, "derived")


@pytest.mark.parametrize(("setting", "slab"), [("0", 32), ("1", 1), ("5000", 5000)])
def test_a_set_slab_size_is_used_whatever_would_be_derived(setting, slab):
    assert resolve_slab(setting, layout(MIB), 33, sequences=10, blocks=19) == SlabSize(slab, "set")


@pytest.mark.parametrize("setting", ["6four", "-1", "1.5", "1e3", "1_0", "64MiB", "²", "9" * 5000], ids=lambda s: s[:9])
def test_a_malformed_slab_size_gives_the_derived_one_and_not_the_pinned(setting):
    assert resolve_slab(setting, layout(MIB), 33, sequences=10, blocks=None) == SlabSize(20, "malformed")
