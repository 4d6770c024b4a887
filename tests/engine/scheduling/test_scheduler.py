"""The scheduler and the block accounting, against a made-up model that checks every read of the cache."""

import random

import pytest

from engine.scheduling.pacing import PromptPace
from tests.engine.simulation import FULL, Simulation, expected_tokens, submit


def widths(schedule):
    return [chunk.end - chunk.start for chunk in schedule.chunks]


@pytest.mark.parametrize("seed", range(600))
def test_every_request_ends_with_its_own_answer_and_no_block_leaks(seed):
    rng = random.Random(seed)
    simulation = Simulation.at_random(rng)
    stems = [[rng.randrange(50) for _ in range(200)] for _ in range(2)]
    tenants, priorities = rng.choice(["a", "a", "ab", "aaabc"]), rng.choice([[0], [0], [-1, 0, 5]])
    for request in range(rng.randint(1, 14)):
        length = rng.randint(1, simulation.context - 1)
        prompt = rng.choice(stems)[: rng.choice([length, length // 2])]
        prompt += [rng.randrange(50) for _ in range(length - len(prompt))]
        submit(
            simulation,
            request,
            prompt,
            rng.choice(tenants),
            rng.choice(priorities),
            max_tokens=rng.randint(0, min(70, simulation.context - length)),
            n=rng.choice([1, 1, 1, 2, 5]),
            stop_token_ids=frozenset(rng.sample(range(50), rng.randint(0, 1))),
            prompt_logprobs=rng.choice([None, None, None, 0]),
        )
        for _ in range(rng.choice([0, 0, 1, 5, 30])):
            simulation.step()
            if rng.random() < 0.04:
                simulation.abort(rng.randint(0, request), rng.choice([None, 0, 1]))
            if rng.random() < 0.1:
                simulation.evict(rng)
            if rng.random() < 0.01:
                simulation.pool.drop_cached()
    simulation.drain()

    for (request, choice), tokens in simulation.tokens.items():
        expected = expected_tokens(simulation.requests[request], choice)
        if (request, choice) in simulation.aborted:
            assert tokens == expected[: len(tokens)]
        else:
            assert tokens == expected
            assert (request, choice) in simulation.finished
    assert simulation.pool.used == 0
    assert not simulation.failures


def test_a_long_prompt_is_chunked_and_decodes_go_on_beside_it():
    simulation = Simulation([FULL], max_tokens=40)
    submit(simulation, 0, range(5), max_tokens=20)
    simulation.step()
    submit(simulation, 1, range(100, 200), max_tokens=2)
    assert [widths(simulation.step()) for _ in range(4)] == [[1, 39], [1, 39], [1, 22], [1, 1]]


def test_a_hit_leaves_at_least_one_token_to_compute():
    simulation = Simulation([FULL])
    for request, length in enumerate([64, 64, 65]):
        submit(simulation, request, range(length), max_tokens=1)
        simulation.drain()
    assert simulation.cached_tokens == {0: 0, 1: 32, 2: 64}


def test_the_tail_of_a_cached_prefix_is_evicted_before_its_head():
    simulation = Simulation([FULL], blocks=4)
    for request, prompt in enumerate([range(97), range(500, 540), range(97)]):
        submit(simulation, request, prompt, max_tokens=1)
        simulation.drain()
    assert simulation.cached_tokens[2] == 64


def test_choices_compute_the_prompt_once_and_copy_only_its_open_block():
    simulation = Simulation([FULL])
    submit(simulation, 0, range(70), max_tokens=5, n=3)
    assert widths(simulation.step()) == [70]
    assert simulation.pool.used == 3
    assert len(simulation.step().copies) == 2
    assert simulation.pool.used == 5


def test_the_newest_sequence_is_preempted_and_the_oldest_advances():
    simulation = Simulation([FULL], blocks=2)
    submit(simulation, 0, range(32), max_tokens=9)
    submit(simulation, 1, range(100, 132), max_tokens=9)
    simulation.step()
    assert [chunk.sequence.request for chunk in simulation.step().chunks] == [0]
    assert simulation.scheduler.preemptions == 1


def test_a_prompt_waits_until_all_of_it_fits():
    simulation = Simulation([FULL], blocks=4, max_tokens=16)
    submit(simulation, 0, range(3), max_tokens=3)
    submit(simulation, 1, range(100, 200), max_tokens=1)
    assert [widths(simulation.step()) for _ in range(4)] == [[3], [1], [1], [16]]


@pytest.mark.parametrize(("blocks", "slabs"), [(None, 1), (40, 8)])
def test_an_unbounded_pool_reuses_cached_blocks_where_a_bounded_one_grows(blocks, slabs):
    simulation = Simulation([FULL], blocks=blocks, slab_blocks=4)
    for request in range(10):
        submit(simulation, request, range(request, request + 100), max_tokens=1)
        simulation.drain()
    assert simulation.pool.slabs == slabs


def test_a_shortage_of_memory_counts_as_a_full_pool_but_the_oldest_may_grow():
    simulation = Simulation([FULL], slab_blocks=2)
    simulation.memory.short_beyond = 2
    submit(simulation, 0, range(30), max_tokens=90)
    submit(simulation, 1, range(100, 130), max_tokens=9)
    simulation.drain()
    assert (simulation.scheduler.preemptions, simulation.pool.slabs) == (1, 2)
    assert simulation.finished == {(0, 0), (1, 0)}


def test_a_bounded_pool_that_is_short_of_memory_evicts_before_it_insists():
    simulation = Simulation([FULL], blocks=20, slab_blocks=2)
    simulation.memory.short_beyond = 2
    for request in range(3):
        submit(simulation, request, range(100 * request, 100 * request + 40), max_tokens=1)
        simulation.drain()
    assert (simulation.pool.slabs, len(simulation.finished)) == (1, 3)


def test_a_failed_allocation_fails_only_the_sequence_that_needed_it():
    simulation = Simulation([FULL], slab_blocks=2)
    simulation.memory.fails_beyond = 2
    submit(simulation, 0, range(30), max_tokens=90)
    submit(simulation, 1, range(100, 130), max_tokens=9)
    simulation.drain()
    [failure] = simulation.failures
    assert (failure.request, simulation.finished) == (0, {(1, 0)})
    assert "no memory" in failure.message


def test_a_request_that_is_refused_at_admission_lets_go_of_its_cached_prefix():
    simulation = Simulation([FULL], slab_blocks=2)
    simulation.memory.fails_beyond = 2
    for request, length in enumerate([40, 200]):
        submit(simulation, request, range(length), max_tokens=1)
        simulation.drain()
    assert [failure.request for failure in simulation.failures] == [1]
    assert simulation.pool.used == 0


def test_a_prefix_that_many_bring_at_once_is_computed_once():
    simulation = Simulation([FULL])
    for request in range(4):
        submit(simulation, request, [*range(100), 200 + request], max_tokens=2)
    assert [widths(simulation.step()) for _ in range(2)] == [[101], [1, 5, 5, 5]]


def test_the_prompt_allowance_holds_only_while_someone_is_decoding():
    simulation = Simulation([FULL])
    simulation.prompt_allowance = 20
    submit(simulation, 0, range(50), max_tokens=3)
    steps = [widths(simulation.step())]
    submit(simulation, 1, range(100, 130), max_tokens=1)
    submit(simulation, 2, range(200, 300), max_tokens=1)
    assert steps + [widths(simulation.step()) for _ in range(3)] == [[50], [1, 20], [1, 10, 10], [90]]


@pytest.mark.parametrize(("reading", "row"), [(0.04, 0.005), (0.012, 0.001), (0.004, 0.0006)])
def test_prompt_chunks_shrink_as_attention_grows_so_that_no_pause_is_long(reading, row):
    """A step costs the reading of the weights, or its rows' arithmetic, which doubles along the prompt."""
    pace, position, pauses = PromptPace(), 0, []
    pace.observe(32 * row, 32, 32)
    pace.observe(reading, 1, 0)
    while position < 4096:
        chunk = pace.allowance
        pauses.append(max(reading, (chunk + 1) * row * (1 + position / 4096)))
        pace.observe(pauses[-1], chunk + 1, chunk)
        position += chunk
    assert 3 * reading < min(pauses) <= max(pauses) < 4 * reading


def test_the_rows_of_many_streams_count_towards_their_pause():
    pace = PromptPace()
    pace.observe(1 / 32, 8, 0)
    pace.observe(32 / 256, 32, 24)
    assert pace.allowance == 17  # with the eight streams, 25 rows take just over three usual steps


def test_a_new_stream_is_not_paced_by_the_gap_of_an_earlier_full_batch():
    pace = PromptPace()
    pace.observe(0.2, 32, 0)
    pace.observe(2.0, 512, 512)  # a short chat and the start of a long prompt, together
    assert pace.allowance == 1
    pace.observe(0.04, 2, 1)
    assert pace.allowance == 30
