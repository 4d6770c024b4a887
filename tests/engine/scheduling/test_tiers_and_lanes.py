"""The disk under the made-up model, which checks every read of the cache."""

import random
import time

import pytest

from tests.engine.simulation import WithDisk, check_answers, random_submit


@pytest.mark.parametrize("seeds", [range(start, start + 30) for start in range(0, 150, 30)], ids=str)
def test_with_a_disk_every_request_ends_with_its_own_answer_and_no_block_leaks(tmp_path, seeds):
    read = 0
    for seed in seeds:
        simulation = WithDisk.at_random(rng := random.Random(seed))
        cache = simulation.attach(tmp_path / str(seed), rng.choice([6, 30, 1000, 1000]))
        stems = [[rng.randrange(50) for _ in range(200)] for _ in range(2)]
        for request in range(16):
            simulation.submit(random_submit(rng, simulation, stems, request))
            for _ in range(rng.choice([0, 1, 5, 30])):
                simulation.step()
                if rng.random() < 0.03:
                    simulation.abort(rng.randint(0, request), rng.choice([None, 0, 1]))
                if rng.random() < 0.2:
                    simulation.evict(rng)
                if rng.random() < 0.005:
                    cache.reset()
            while rng.random() < 0.9 and cache.writer.pending:
                time.sleep(0.0005)
            if rng.random() < 0.5:
                simulation.pool.drop_cached()
        simulation.drain()
        check_answers(simulation)
        assert not (cache._hits or cache._selections or cache._waiting or cache.catalog.failure)
        read += cache.reader.read
    assert read > 30
