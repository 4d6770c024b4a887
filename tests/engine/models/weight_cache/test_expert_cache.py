"""Which experts the cache reads, and which it keeps, over real files."""

import ctypes
import errno
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.kernels.cpu.expert_cache import ExpertCache
from engine.kernels.cpu.weight_file import WeightFile
from engine.kernels.cpu.weight_file_format import FileWriter

EXPERTS = 16
ALL = list(range(EXPERTS))


def piece(layer, number, size):
    return bytes([layer, number]) * (size // 2)


class Layers:
    """A cache of layers whose pieces have these sizes, and say whose they are. A row chooses two."""

    def __init__(self, folder, sizes, kept):
        self.cache = ExpertCache(kept)
        self.sizes = sizes
        self.reads = []
        for layer, size in enumerate(sizes):
            writer = FileWriter(folder / str(layer))
            for number in ALL:
                writer.append([memoryview(piece(layer, number, size))])
            writer.commit(b"")
            writer.close()
            file = WeightFile.open(folder / str(layer), repack=None, threads=ThreadPoolExecutor(1))
            file.read = self._noting(layer, file.read)
            self.cache.add_layer(file, chosen=2)

    def _noting(self, layer, read):
        def noted(number, into):
            self.reads.append((layer, number))
            return read(number, into)

        return noted

    def call(self, layer, numbers, height=1):
        self.cache.ask(layer, numbers, [height] * len(numbers))
        given = []
        while taken := self.cache.take():
            for number, address in taken:
                assert ctypes.string_at(address, self.sizes[layer]) == piece(layer, number, self.sizes[layer])
                given.append(number)
        assert sorted(given) == sorted(numbers)

    def step(self, numbers, height=1):
        """Calls every layer, and returns how many reads that took."""
        before = len(self.reads)
        for layer in range(len(self.sizes)):
            self.call(layer, numbers, height)
        return len(self.reads) - before


@pytest.mark.parametrize("kept", [1, 3, 12])
def test_every_call_gets_its_own_experts_whatever_came_before(tmp_path, kept):
    layers = Layers(tmp_path, [4096, 9024, 4096, 4096, 9024], kept)
    draw = random.Random(kept)
    for _ in range(200):
        layer = draw.randrange(5)
        numbers = draw.sample(ALL, draw.randint(2, EXPERTS))
        if draw.random() < 0.2:  # a call that fails half-way
            layers.cache.ask(layer, numbers, [8] * len(numbers))
            layers.cache.take()
        else:
            layers.call(layer, numbers, height=draw.choice([1, 8]))


def test_steps_that_need_every_expert_still_find_most_of_those_kept(tmp_path):
    """By least recent use, each step would read all 192."""
    layers = Layers(tmp_path, [4096] * 12, kept=8)
    assert layers.step(ALL, height=8) == 192
    assert [layers.step(ALL, height=8) <= 192 - 64 for _ in range(6)] == [True] * 6


def test_popular_experts_outlast_rare_ones(tmp_path):
    layers = Layers(tmp_path, [4096] * 4, kept=3)
    for turn in range(60):
        layers.step([0, 1 + turn % 15] if turn % 3 == 0 else [1 + turn % 15, 1 + (turn + 7) % 15])
    assert sum(number == 0 for _, number in layers.reads[len(layers.reads) // 2 :]) == 0


@pytest.mark.parametrize(("height", "ahead"), [(1, 0), (8, EXPERTS)])
def test_only_many_rows_have_the_next_layer_read_ahead(tmp_path, height, ahead):
    layers = Layers(tmp_path, [4096] * 4, kept=8)
    layers.call(0, ALL, height)
    layers.cache._readers.shutdown()
    assert sorted(layers.reads) == [(0, number) for number in ALL] + [(1, number) for number in range(ahead)]


def test_a_read_that_fails_is_made_up_for_from_the_mapping(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    layers = Layers(tmp_path, [4096], kept=2)
    monkeypatch.setattr("os.preadv", fail)
    assert layers.step(ALL) == EXPERTS
