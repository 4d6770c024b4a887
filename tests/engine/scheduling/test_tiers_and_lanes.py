"""The disk under the made-up model, which checks every read of the cache."""

import pickle
import random
import time

import pytest

from cache.disk.files import BlockFiles
from cache.disk.tiered import TieredCache
from tests.engine.simulation import Simulation, check_answers, random_submit

PAYLOAD = 8192


class WithDisk(Simulation):
    def attach(self, folder, blocks):
        files = BlockFiles(folder, b"", PAYLOAD)
        self.scheduler.cache = TieredCache(self.layout, self.pool, self, files, blocks * files.file_bytes, lambda: None)
        return self.scheduler.cache

    def wait_for_steps(self):
        pass

    def copy_out(self, block, payload):
        payload[:] = pickle.dumps(self.memory.blocks[block].copy()).ljust(PAYLOAD)
        assert len(payload) == PAYLOAD

    def copy_in(self, block, payload):
        self.memory.blocks[block] = pickle.loads(payload)

    def held_blocks(self):
        return [*super().held_blocks(), *(b for each in self.scheduler.cache._waiting.values() for b in each.held)]

    def check_progress(self, schedule, live):
        if not schedule.chunks and live:
            assert any(sequence.tables.fetching for sequence in self.scheduler.running) or self.scheduler.preemptions
            time.sleep(0.0002)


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
