"""Sliding layers, the rolling window and compressed rows, in the scheduler's simulation."""

import pytest

from cache.layout import AttentionKind, CompressedKind, RollingKind
from cache.rolling import Promise
from cache.table import RefusalError
from tests.engine.simulation import FULL, Fixed, NoisyOracle, Simulation, expected_tokens, submit

SLIDING = AttentionKind(64, window=64)
ROLLING = RollingKind(64, history=3, rollback=8)


def most_blocks_held(length):
    simulation, most = Simulation([SLIDING], max_tokens=16, context=640), 0
    submit(simulation, 0, range(length // 2), max_tokens=length // 2)
    while not simulation.finished:
        simulation.step()
        most = max(most, simulation.pool.used)
    return most


def test_ten_windows_hold_no_more_blocks_than_two():
    assert most_blocks_held(640) == most_blocks_held(128) == 3


def test_a_block_leaves_the_window_only_once_the_tokens_that_push_it_out_are_accepted():
    simulation = Simulation([SLIDING], drafter=Fixed([99] * 6))  # never right
    submit(simulation, 0, range(92), max_tokens=30)
    firsts = []
    for _ in range(4):
        simulation.step()
        firsts.append(simulation.scheduler.running[0].tables.groups[0].first)
    # Drafts reach position 98 from the second step on, but position 95 is the first not to see block 0.
    assert firsts == [0, 0, 0, 1]
    assert simulation.scheduler.draft_tokens == 18


@pytest.mark.parametrize(("lost", "hit"), [(None, 128), (1, 128), (2, 64), (3, 96)])
def test_a_hit_needs_the_blocks_of_its_window_and_no_others(lost, hit):
    simulation = Simulation([FULL, SLIDING], blocks=20)
    submit(simulation, 0, range(130), max_tokens=2)
    simulation.step()
    hashes = simulation.scheduler.running[0].tables.hashes
    simulation.drain()
    if lost is not None:
        index = simulation.pool.index
        block = index.find((1, hashes[lost]))
        index.idle.move_to_end(block, last=False)
        simulation.pool._free.append(index.evict())
    submit(simulation, 1, range(130), max_tokens=2)
    simulation.drain()
    assert simulation.cached_tokens[1] == hit


def three_rows():
    simulation = Simulation([ROLLING])
    for request, length in enumerate([40, 9, 25]):
        submit(simulation, request, range(request, request + length), max_tokens=12)
    simulation.step()
    return simulation, [sequence.tables.groups[0] for sequence in simulation.scheduler.running]


def right_answers(simulation):
    return {r for r, _ in simulation.finished if simulation.tokens[r, 0] == expected_tokens(simulation.requests[r], 0)}


def test_a_row_shorter_than_the_window_is_accepted_beside_longer_ones():
    simulation, tables = three_rows()
    assert ROLLING.width == 11
    assert [table.promise for table in tables] == [(40, 29), (9, 0), (25, 14)]
    simulation.drain()
    assert right_answers(simulation) == {0, 1, 2}


def test_a_promise_longer_than_the_window_is_refused_by_name_and_the_others_carry_on():
    simulation, tables = three_rows()
    tables[2].promise = Promise(tokens=25, base=13)
    simulation.drain()
    [failure] = simulation.failures
    assert failure.message == (
        "The KV cache refused the row of request 2, choice 0: it promises a run of 12 tokens (tokens 25, base 13), "
        "but the rolling window is 11 wide."
    )
    assert right_answers(simulation) == {0, 1}
    assert simulation.pool.used == 0


def test_a_rollback_that_needs_history_from_before_base_is_refused():
    promise = Promise(tokens=40, base=29)
    promise.check(ROLLING, 32)
    with pytest.raises(RefusalError, match=r"position 31 needs history from 28, .* base 29 up to tokens 40"):
        promise.check(ROLLING, 31)


def test_more_drafts_than_the_window_can_take_back_fail_their_request():
    simulation = Simulation([ROLLING], drafter=Fixed([99] * 9))
    submit(simulation, 0, range(20), max_tokens=30)
    simulation.drain()
    assert "needs history from 18" in simulation.failures[0].message


def test_a_prefix_is_reused_from_a_snapshot_also_where_prompts_part():
    simulation = Simulation([FULL, ROLLING], blocks=60)
    prompts = [[*range(70), *range(100 * i, 100 * i + 70)] for i in (1, 1, 2, 3)]
    for request, prompt in enumerate(prompts):
        submit(simulation, request, prompt, max_tokens=3)
        simulation.drain()
    assert simulation.cached_tokens == {0: 0, 1: 128, 2: 0, 3: 64}


def test_each_row_commits_its_own_accepted_count():
    simulation = Simulation([FULL, SLIDING, ROLLING], drafter=NoisyOracle(3, 0.8))
    for request in range(6):
        submit(simulation, request, range(request, 30), max_tokens=40)
    simulation.step()
    schedule = simulation.step()
    assert len({len(chunk.drafts) for chunk in schedule.chunks}) > 2
    assert len({chunk.sequence.generated for chunk in schedule.chunks}) > 2
    simulation.drain()
    assert right_answers(simulation) == set(range(6))


@pytest.mark.parametrize(("blocks", "hit"), [(2, 128), (1, 64)])
def test_a_hit_inside_a_compressed_block_copies_it_or_without_room_takes_it_over(blocks, hit):
    simulation = Simulation([CompressedKind(64, rate=4, stretch=5)], blocks=blocks)
    for request, prompt in enumerate([range(140), [*range(70), *range(500, 560)], range(140)]):
        submit(simulation, request, prompt, max_tokens=3)
        simulation.drain()
    assert simulation.cached_tokens == {0: 0, 1: 64, 2: hit}
    assert right_answers(simulation) == {0, 1, 2}
