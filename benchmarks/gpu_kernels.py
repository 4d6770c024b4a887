"""The rest of the GPU's kernels, each as a graph replays it in a decode step. `benchmarks.gpu` runs this."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from cache.layout import lay_out
from cache.paged import BlockTables, PagedCache
from cache.pool import BlockPool
from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.card import Card
from engine.kernels.cuda.workspace import reserve_bytes
from engine.kernels.interface import Factors, Layers, Routing
from engine.kernels.recurrence import Recurrence
from engine.models.checkpoints.gguf.formats import FORMATS
from engine.models.layers.attention import Attention
from engine.models.layers.latent_attention import LatentAttention
from engine.models.layers.recurrent import GatedDelta, Mamba2
from engine.models.layers.short_convolution import ShortConvolution
from engine.models.precision import DType, Precision
from engine.models.rope_spec import Rope
from engine.startup.checks.mixers import Mixer, build
from engine.startup.checks.rows import random_quantized


class ExpertSizes(NamedTuple):
    total: int
    chosen: int
    size: int
    hidden: int


class Sizes(NamedTuple):
    """The sizes at which the kernels are measured."""

    dtype: DType
    rows: tuple[int, ...]
    history: int
    copies: int  # of each layer, taken in turns, so that they do not stay in the second-level cache
    matrix: tuple[int, int]  # its outputs and its inputs
    experts: ExpertSizes
    mixers: dict[str, Mixer]


def _mixers(heads: int, size: int) -> dict[str, Mixer]:
    return {
        "attention with sinks": Attention(2 * heads, max(1, heads // 4), size // 2, sinks=True),
        "latent attention": LatentAttention(heads, 4 * size, None, size, size, Rope(1e4, size // 2, paired=True)),
        "gated delta": GatedDelta(Recurrence(True, heads // 2, heads, size, size, 4, size), 1e-6),
        "Mamba-2": Mamba2(Recurrence(False, max(1, heads // 4), 2 * heads, size, size // 2, 4, size // 2), 1e-5),
        "short convolution": ShortConvolution(3),
    }


FULL = Sizes(
    "bfloat16",
    rows=(1, 32),
    history=4096,
    copies=4,
    matrix=(14_336, 4096),
    experts=ExpertSizes(total=128, chosen=8, size=768, hidden=2048),
    mixers=_mixers(heads=32, size=128),
)
TINY = Sizes(
    "float16",
    rows=(1,),
    history=32,
    copies=1,
    matrix=(32, 256),
    experts=ExpertSizes(total=2, chosen=1, size=256, hidden=256),
    mixers=_mixers(heads=2, size=8),
)


class Case(NamedTuple):
    """One thing to time: some layers, and their inputs."""

    name: str
    layers: Layers
    inputs: list[torch.Tensor]
    bytes: int  # that it must read or write
    batch: Batch | None = None


def measure(card: Card, sizes: Sizes, limit: float, seconds_of: Callable[[Callable[[], object]], float]) -> None:
    """Prints each kernel's time, and its share of `limit`, the card's bandwidth.

    A time includes the step's inputs and the graph's launch.
    """
    for rows in sizes.rows:
        dtype = getattr(torch, sizes.dtype)
        reserve = reserve_bytes(card.multiprocessors, 1, 1, 576)
        for cases in (_matrices, _experts, _adapters, _stateful):
            backend = CudaBackend(card, reserve, rows, dtype=dtype)
            for case in cases(backend, sizes, rows):
                batch = case.batch or Batch([Span([0], 0, [])] * rows, SlabStorage(64))
                replay = backend.replayed(case.layers)
                seconds = seconds_of(lambda: replay(batch, case.inputs))  # noqa: B023
                share = case.bytes / seconds / limit
                print(f"{case.name:42}{rows:3} rows {seconds * 1e6:8.0f} us, {share:6.1%} of the bandwidth", flush=True)


def _each(calls: list[Callable[[torch.Tensor], object]]) -> Layers:
    """Layers that make each of the calls on the same input."""

    def layers(_: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        for call in calls:
            call(inputs[0])
        return inputs[0]

    return layers


def _matrices(backend: CudaBackend, sizes: Sizes, rows: int) -> Iterator[Case]:
    outputs, inputs = sizes.matrix
    dtype = getattr(torch, sizes.dtype)
    x = torch.randn(rows, inputs, device=backend.torch_device)
    for name in (sizes.dtype, "Q8_0", "Q4_K", "MXFP4"):
        form = FORMATS.get(name)
        weight = random_quantized(form, outputs, inputs) if form else torch.randn(outputs, inputs, dtype=dtype)
        size = sizes.copies * outputs * (form.row_bytes(inputs) if form else 2 * inputs)
        yield Case(
            f"{sizes.copies} matrices in {name}",
            _each([backend.linear(weight) for _ in range(sizes.copies)]),
            [x],
            size,
        )


def _experts(backend: CudaBackend, sizes: Sizes, rows: int) -> Iterator[Case]:
    count = sizes.experts.total
    chosen = sizes.experts.chosen
    size = sizes.experts.size
    hidden = sizes.experts.hidden
    form = FORMATS["Q4_K"]
    up = random_quantized(form, 2 * size, hidden)
    down = random_quantized(form, hidden, size)
    pairs = [(backend.linear(up, gate="silu"), backend.linear(down)) for _ in range(count)]
    routed = backend.experts(list(pairs), Routing(count, chosen), None)
    logits = torch.randn(rows, count)
    used = len(logits.topk(chosen).indices.unique())  # type: ignore[no-untyped-call]
    on_device = logits.to(backend.torch_device)
    each = 2 * size * form.row_bytes(hidden) + hidden * form.row_bytes(size)
    x = torch.randn(rows, hidden, device=backend.torch_device)
    yield Case(f"{chosen} of {count} experts in Q4_K", _each([lambda x: routed(x, on_device)]), [x], used * each)


def _adapters(backend: CudaBackend, sizes: Sizes, rows: int) -> Iterator[Case]:
    outputs, inputs = sizes.matrix
    factors = [[Factors(torch.randn(16, inputs), torch.randn(outputs, 16), 0, 1e-6)] for _ in range(8)]
    add = backend.low_rank(factors, inputs, outputs, getattr(torch, sizes.dtype))
    backend.choose_adapters([row % 8 for row in range(rows)])
    x, out = (torch.zeros(rows, size, device=backend.torch_device) for size in (inputs, outputs))
    yield Case("adapters of rank 16", _each([lambda x: add(x, None, out)]), [x], min(rows, 8) * 32 * (inputs + outputs))


def _stateful(backend: CudaBackend, sizes: Sizes, rows: int) -> Iterator[Case]:
    """A case for each mixer that keeps a cache or a state."""
    precision = Precision(sizes.dtype)
    hidden = sizes.matrix[1]
    device = backend.torch_device
    for name, mixer in sizes.mixers.items():
        attends = isinstance(mixer, Attention | LatentAttention)
        layout = lay_out(mixer.cache(hidden, precision, 0), 8192, 8192)
        start = sizes.history - 1
        storage = SlabStorage(layout.block_bytes, device=device)
        cache = PagedCache(layout, BlockPool(None, 64, storage))
        spans = []
        for row in range(rows):
            tables = BlockTables()
            cache.open(tables, [], 0)
            cache.extend(tables, 0, start, [], insist=True)
            cache.commit(tables, [row] * start, start)
            cache.extend(tables, start, start + 1, [], insist=True)
            spans.append(Span([0], start, [tables.groups[0].view()]))
        built = build(backend, mixer, precision, 0, hidden)
        inputs = [torch.randn(rows, size, device=device) for size in (built.inputs, built.rotated)]
        size = rows * layout.peak_blocks(sizes.history) * layout.block_bytes * (1 if attends else 2)

        def layers(batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
            return built.run(inputs[0], inputs[1], batch)  # noqa: B023

        label = f"{name}, after {sizes.history:,} tokens" if attends else name
        yield Case(label, layers, inputs, size, Batch(spans, storage))
