"""Compressed attention against its equations in float64, for each instruction set that this machine runs."""

import random
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from cache.layout import BLOCK_TOKENS, CompressedKind, LayerPlace, RollingKind
from cache.storage import SlabStorage
from cache.views import BlockList, RollingState
from engine.kernels.batch import Batch, Span
from engine.kernels.compressed import CompressedLayer, IndexQueries, Pooler, Pooling, Unpooled
from engine.kernels.cpu import _native
from engine.kernels.cpu.backend import CpuBackend
from engine.kernels.reference.backend import ReferenceBackend

pytestmark = pytest.mark.usefixtures("one_torch_thread")

OFFSET, ROLLBACK, EPS = 192, 5, 1e-3  # another layer's bytes come first
RESERVE = 1 << 22


class Shape(NamedTuple):
    heads: int
    size: int
    rotary: int
    window: int | None
    rate: int = 0
    index: tuple[int, int, int] | None = None  # heads, size and the rows chosen
    first: int = 0
    lengths: tuple[int, ...] = (1, 6, 45, 300)


SHAPES = {
    "window": Shape(3, 22, 8, 40),
    "no window, from position 1": Shape(35, 7, 6, None, first=1),
    "every row": Shape(5, 38, 38, 130, rate=3),
    "indexed": Shape(3, 22, 8, 40, rate=4, index=(37, 15, 6)),
    "indexed, in several runs and splits": Shape(2, 16, 2, 9, rate=1, index=(20, 34, 150), lengths=(3, 430)),
    "published, heavy": Shape(64, 512, 64, 128, rate=128, lengths=(130,)),
    "published, sparse": Shape(64, 512, 64, 128, rate=4, index=(64, 128, 5), lengths=(37,)),
}


class Inputs(NamedTuple):
    queries: torch.Tensor
    keys: torch.Tensor
    raw: torch.Tensor
    index_queries: torch.Tensor
    index_weights: torch.Tensor


def case(shape, dtype=torch.float32):
    torch.manual_seed(0)
    (index_heads, index_size, chosen), groups = shape.index or (0, 0, 0), 2 if shape.index else 1
    sizes = [size for size in (shape.size, index_size) if size]
    raw_floats, pooling = 2 * groups * sum(sizes), None
    if shape.rate:
        poolers = tuple(Pooler(size, torch.randn(shape.rate, groups * size), torch.rand(size) + 0.5) for size in sizes)
        tail = RollingKind(4 * raw_floats, groups * shape.rate - 1, ROLLBACK)
        rows = CompressedKind(sum(size * dtype.itemsize + 4 * (dtype == torch.int8) for size in sizes), shape.rate, 2)
        places = LayerPlace(1, OFFSET), rows, LayerPlace(2, OFFSET)
        pooling = Pooling(groups, poolers, tail, *places, index_heads, chosen)
    sinks = torch.linspace(-3, 6, shape.heads)
    sinks[0] = 200  # beyond what exp can take
    layer = CompressedLayer(*shape[:4], shape.first, dtype, LayerPlace(0, OFFSET), sinks, EPS, pooling)
    widths = shape.heads * shape.size, shape.size, raw_floats, index_heads * index_size, index_heads
    return layer, [Inputs(*(torch.randn(length, width) for width in widths)) for length in shape.lengths]


def angles(layer, positions):
    return positions[:, None] * torch.logspace(0, -3, layer.rotary // 2, dtype=torch.float64)


def table(layer, positions):
    return torch.cat([angles(layer, positions).cos(), angles(layer, positions).sin()], 1).float()


def turned(layer, x, positions):
    """`x` is [positions, heads, size], and each pair at its end is a complex number."""
    pairs = torch.complex(x[..., -layer.rotary :: 2], x[..., 1 - layer.rotary :: 2])
    pairs = pairs * torch.exp(1j * angles(layer, positions))[:, None]
    return torch.cat([x[..., : -layer.rotary], torch.view_as_real(pairs).flatten(2)], 2)


def pooled(layer, pooler, raw):
    rate, groups = layer.pooling.rows.rate, layer.pooling.groups
    values, gates = raw[: len(raw) // rate * rate].view(-1, rate, 2, groups, pooler.size).unbind(2)
    gates, rows = gates + pooler.bias.view(rate, groups, -1), torch.zeros(len(values), 1, pooler.size).double()
    for row in range(len(rows)):
        parts = [(row, -1), (row - 1, 0)][: min(groups, row + 1)]
        own_values, own_gates = (torch.cat([x[group, :, half] for group, half in parts]) for x in (values, gates))
        rows[row] = (own_values * own_gates.softmax(0)).sum(0)
    normed = functional.rms_norm(rows, [pooler.size], pooler.norm.double(), EPS)
    return turned(layer, normed, torch.arange(len(rows)) * rate)[:, 0]


def oracle(layer, inputs):
    queries, keys, raw, index_queries, index_weights = (x.double() for x in inputs)
    positions, pooling, results = torch.arange(len(keys)), layer.pooling, []
    queries = turned(
        layer, functional.rms_norm(queries.unflatten(1, (layer.heads, -1)), [layer.head_size], eps=EPS), positions
    )
    keys = turned(layer, keys[:, None], positions)[:, 0]
    if pooling:
        parts = raw.split([2 * pooling.groups * each.size for each in pooling.poolers], dim=1)
        rows = [pooled(layer, *each) for each in zip(pooling.poolers, parts, strict=True)]
    if pooling and pooling.index_heads:
        index_queries = turned(layer, index_queries.unflatten(1, (pooling.index_heads, -1)), positions)
    for at, query in enumerate(queries):
        seen = keys[max(layer.first, at + 1 - (layer.window or at + 1)) : at + 1]
        if pooling:
            chosen = list(range((at + 1) // pooling.rows.rate))
            if pooling.index_heads:
                scores = (index_weights[at] @ (index_queries[at] @ rows[1].T).relu()).tolist()
                chosen = sorted(chosen, key=scores.__getitem__, reverse=True)[: pooling.chosen]
            seen = torch.cat([seen, rows[0][chosen]])
        shares = torch.cat([query @ seen.T / layer.head_size**0.5, layer.sinks[:, None]], 1).softmax(1)
        results.append(shares[:, :-1] @ seen)
    return turned(layer, torch.stack(results), -positions).flatten(1).float()


class Sequence:
    """Its blocks lie in any order, and begin as NaN."""

    def __init__(self, layer, inputs, free):
        self.inputs, self.outputs, self._pooling = inputs, [], layer.pooling
        count = (len(inputs.keys) + ROLLBACK) // BLOCK_TOKENS + 1
        self._window, self._rows = ([free.pop() for _ in range(count)] for _ in range(2))
        self._tail, self._spare, self._held = free.pop(), free.pop(), (0, 0)
        self._snapshot = None

    def span(self, width):
        start, tables = len(self.outputs), [BlockList(0, self._window)]
        if self._pooling:
            kind, boundary = self._pooling.tail, (start + width) // BLOCK_TOKENS * BLOCK_TOKENS
            self._snapshot = (self._spare, boundary) if boundary > start else None
            tables += [
                RollingState(self._tail, kind.width, start, *self._held, self._snapshot),
                BlockList(0, self._rows),
            ]
            self._held = start + width, max(self._held[1], start + width - kind.width)
        return Span([0] * width, start, tables)

    def resume_from_snapshot(self):
        if self._pooling and self._snapshot and (boundary := self._snapshot[1]) <= len(self.outputs):
            self._tail, self._spare = self._spare, self._tail
            self._held = boundary, max(0, boundary - self._pooling.tail.history)
            del self.outputs[boundary:]


def run(backend, layer, inputs, seed, widths=(1, 1, 2, 3, 9, 40, 100), draft=torch.nan):
    """Random windows that end in rejected drafts. A sequence often resumes from its snapshot."""
    rng, paged, pooling = random.Random(seed), backend.compressed(layer), layer.pooling
    largest = max(pooling.tail.layer_bytes, pooling.rows.layer_bytes) if pooling else 0
    storage = SlabStorage(OFFSET + max(largest, BLOCK_TOKENS * 4 * layer.head_size) // 64 * 64 + 64)
    count = sum(2 * (len(each.keys) // BLOCK_TOKENS + 3) for each in inputs)
    assert storage.grow(count, True)
    for block in storage.blocks:
        block.fill_(0xFF)
    free = rng.sample(range(count), count)
    sequences = [Sequence(layer, each, free) for each in inputs]
    while busy := [each for each in sequences if len(each.outputs) < len(each.inputs.keys)]:
        busy, windows, kept = rng.sample(busy, rng.randint(1, len(busy))), [], []
        for each in busy:
            width, wrong = rng.choice(widths), rng.choice([0, 0, 1, ROLLBACK])
            right = [x[len(each.outputs) :][:width] for x in each.inputs]
            windows.append(Inputs(*(torch.cat([x, torch.full((wrong, x.shape[1]), draft)]) for x in right)))
            kept.append(len(right[0]))
        batch = Batch([each.span(len(x.keys)) for each, x in zip(busy, windows, strict=True)], storage)
        flat, rotation = Inputs(*map(torch.cat, zip(*windows, strict=True))), table(layer, batch.positions)
        unpooled = pooling and Unpooled(flat.raw, table(layer, batch.positions + 1 - pooling.rows.rate))
        paged.store(flat.keys, rotation, unpooled, batch)
        index = IndexQueries(flat.index_queries, flat.index_weights) if flat.index_weights.numel() else None
        results = paged.attend(flat.queries, rotation, index, batch)
        for each, first, right in zip(busy, batch.first_rows, kept, strict=False):
            each.outputs += results[first : first + right]
            if rng.random() < 0.5:
                each.resume_from_snapshot()
    assert all((block[:OFFSET] == 0xFF).all() for block in storage.blocks)
    return torch.stack([row for each in sequences for row in each.outputs])


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_it_is_right_and_the_same_in_any_windows_batches_and_threads(isa, name, monkeypatch):
    layer, inputs = case(SHAPES[name])
    whole = run(CpuBackend(isa, 1, 0), layer, inputs, 0, widths=[999])
    torch.testing.assert_close(whole, torch.cat([oracle(layer, each) for each in inputs]), atol=2e-5, rtol=1e-4)
    monkeypatch.setattr("engine.kernels.cpu.compressed.TILE_SCORES", 400)  # a few queries at a time, or only one
    assert torch.equal(run(CpuBackend(isa, 2, 0), layer, inputs, 1), whole)
    assert torch.equal(run(CpuBackend(isa, 3, RESERVE), layer, inputs, 2), whole)


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_threads_share_the_splits_of_a_few_queries_within_the_workspace(isa):
    layer, inputs = case(SHAPES["every row"])
    alone = run(CpuBackend(isa, 1, 0), layer, inputs, 0, widths=[999])
    backend = CpuBackend(isa, 3, RESERVE)
    whole, backend.workspace = backend.workspace, backend.workspace[:5000]
    assert torch.equal(run(backend, layer, inputs, 1, widths=[1, 2]), alone)
    assert whole[:5000].any() and not whole[5000:].any()


@pytest.mark.parametrize("name", SHAPES)
def test_the_reference_is_right_in_any_windows(name, monkeypatch):
    """It multiplies the keys that it masks by zero, so its drafts cannot be NaN."""
    monkeypatch.setattr("engine.kernels.reference.compressed.TILE_SCORES", 100_000)
    layer, inputs = case(SHAPES[name])
    expected = torch.cat([oracle(layer, each) for each in inputs])
    torch.testing.assert_close(run(ReferenceBackend(), layer, inputs, 1, draft=9.0), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "step"), [(torch.bfloat16, 2**-8), (torch.float16, 2**-11), (torch.int8, 2**-7)], ids=str
)
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_a_narrow_cache_rounds_as_the_reference_does_and_keeps_one_answer(isa, dtype, step):
    layer, inputs = case(SHAPES["indexed"]._replace(lengths=(6, 100)), dtype)
    found = run(CpuBackend(isa, 1, 0), layer, inputs, 0, widths=[999])
    expected = run(ReferenceBackend(), layer, inputs, 0, widths=[999], draft=0.0)
    torch.testing.assert_close(found, expected, atol=step, rtol=0)
    assert (found - expected).abs().mean() < step / 100
    assert torch.equal(run(CpuBackend(isa, 2, RESERVE), layer, inputs, 1), found)


@pytest.mark.parametrize("weight", [0.0, -1.0], ids=["all tie", "some tie above the rest"])
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_of_rows_whose_scores_tie_the_earlier_are_chosen(isa, weight):
    layer, inputs = case(SHAPES["indexed"]._replace(index=(1, 15, 6)))
    inputs = [each._replace(index_weights=torch.full_like(each.index_weights, weight)) for each in inputs]
    expected = torch.cat([oracle(layer, each) for each in inputs])
    torch.testing.assert_close(run(CpuBackend(isa, 2, 0), layer, inputs, 0), expected, atol=2e-5, rtol=1e-4)
