"""How a layer's experts are loaded and laid out, and the model of torch's allocator that counts what that loses."""

import gc
import random
import weakref

import pytest
import torch

from config.errors import StartupError
from engine.kernels.weight import Quantized, Unpacked
from engine.models.checkpoints.gguf.formats import FORMATS
from tests.cuda.budget.caching_allocator import MIB, CachingAllocator
from tests.cuda.random_inputs import random_quantized


def buffers(linears):
    storages = (part.data.untyped_storage() for linear in linears for part in linear.parts)
    return {storage.data_ptr(): storage for storage in storages}


def assert_values(linears, weights):
    for linear, weight in zip(linears, weights, strict=True):
        expected = weight.widened(torch.float32) if isinstance(weight, Quantized) else weight
        torch.testing.assert_close(linear.embed(torch.arange(len(expected), dtype=torch.int32)).cpu(), expected)


def test_matrices_of_one_format_fill_one_buffer_which_goes_when_they_do(backend):
    weights = [random_quantized(FORMATS["Q8_0"], 16, 256, seed) for seed in range(7)]
    linears = backend.linears(7, lambda index: Unpacked(weights[index]))
    assert_values(linears, weights)
    [buffer] = buffers(linears).values()
    assert buffer.nbytes() == 7 * 16 * 8 * 34  # a block of Q8_0 has 34 bytes
    buffer = weakref.ref(buffer)
    del linears
    gc.collect()
    assert buffer() is None


def test_a_stack_of_mixed_sizes_keeps_its_values_and_the_next_takes_up_what_it_leaves(backend):
    small = [random_quantized(FORMATS["Q4_0"], 5, 32, seed) for seed in range(5)]
    mixed = [small[0], torch.randn(8, 32), *small[1:3]]
    first = backend.linears(4, lambda index: Unpacked(mixed[index]))
    second = backend.linears(2, lambda index: Unpacked(small[3 + index]))
    assert_values(first + second, mixed + small[3:])
    assert len(buffers(first + second)) == 2


def test_each_piece_is_read_once_and_a_failure_to_read_reaches_the_loader(backend):
    weight = random_quantized(FORMATS["Q4_0"], 8, 32)
    reads = []

    def read(index):
        def read_rows(start, stop):
            reads.append(index)
            if index == 9:
                raise StartupError("cut short")
            return weight.read(start, stop)

        return Unpacked(Quantized(weight.format, weight.shape, read_rows))

    backend.linears(9, read)
    assert sorted(reads) == list(range(9))
    with pytest.raises(StartupError, match="cut short"):
        backend.linears(12, read)


@pytest.mark.parametrize(
    ("sizes", "reserved_mib"),
    [
        ([1] * 4096, 2),  # each takes 512 bytes
        ([1] * 4097, 4),
        ([MIB] * 3, 4),
        ([MIB + 1], 20),
        ([6 * MIB] * 4, 40),
        ([10 * MIB], 10),
        ([10 * MIB + 1, 3 * MIB // 2], 12),  # what the first leaves is split off
        ([11 * MIB, MIB], 14),  # a small one never takes a large one's rest
    ],
)
def test_the_model_of_the_allocator_rounds_and_splits_as_torch_does(sizes, reserved_mib):
    allocator = CachingAllocator()
    for size in sizes:
        allocator.allocate(size)
    allocator.empty_cache()
    assert allocator.reserved_bytes == reserved_mib * MIB


def test_the_model_of_the_allocator_merges_free_neighbours_and_returns_only_whole_segments():
    allocator = CachingAllocator()
    first, second, third = (allocator.allocate(6 * MIB) for _ in range(3))
    allocator.free(first)
    allocator.free(second)
    allocator.empty_cache()
    merged = allocator.allocate(12 * MIB)
    assert allocator.reserved_bytes == 20 * MIB
    allocator.free(third)
    allocator.free(merged)
    allocator.empty_cache()
    assert allocator.reserved_bytes == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_model_of_the_allocator_reserves_about_what_torch_does():
    """Not to the byte, since among free blocks of one size torch goes by the addresses that the driver gave it."""
    rng = random.Random(0)
    allocator = CachingAllocator()
    held = []
    gc.collect()
    before = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):  # which has no blocks yet
        for step in range(600):
            size = int(2 ** rng.uniform(16, 25))
            held.append((torch.empty(size, dtype=torch.uint8, device="cuda"), allocator.allocate(size)))
            if step % 3 == 0:
                allocator.free(held.pop(rng.randrange(len(held)))[1])
    assert torch.cuda.memory_reserved() - before == pytest.approx(allocator.reserved_bytes, rel=0.02)
