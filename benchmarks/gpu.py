"""Decode attention and a one-row step on a GPU, each beside its aim, for a random-weight model of Llama 3 8B's shape.

python -m benchmarks.gpu [--tiny]
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from cache.attention import AttentionTable
from cache.layout import AttentionKind, LayerPlace, blocks_for
from cache.pool import BlockPool
from cache.storage import SlabStorage
from config.errors import StartupError
from config.settings import Settings
from engine.core import Engine
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.card import Card, find_card
from engine.kernels.cuda.graphs import GraphCapture, uncaptured
from engine.kernels.cuda.workspace import reserve_bytes
from engine.kernels.gather import gather_attention
from engine.kernels.interface import AttentionLayer
from engine.messages import Sampling, Start, Submit
from engine.models.precision import DType
from engine.models.spec import Layer, ModelSpec, Rope

ATTENTION_SHARE, GATHER_RATIO, STEP_SHARE = 0.80, 3.0, 0.75
_SLAB_BLOCKS = 500  # so that rows cross slabs


class Shape(NamedTuple):
    spec: ModelSpec
    rows: int  # of decode attention
    tokens: int  # in each of them
    prompt: int  # before the one-row steps
    repeats: int


def _llama(dtype: DType, layers: int, heads: int, head_size: int, inner: int, vocabulary: int) -> ModelSpec:
    return ModelSpec(
        family="llama",
        dtype=dtype,
        context=8192,
        vocab_size=vocabulary,
        hidden_size=heads * head_size,
        intermediate_size=inner,
        heads=heads,
        kv_heads=heads // 4,
        head_size=head_size,
        layers=(Layer(Rope("default", 500_000.0, head_size)),) * layers,
        tied_head=False,
        norm_eps=1e-5,
    )


FULL = Shape(_llama("bfloat16", 32, 32, 128, 14_336, 128_256), rows=32, tokens=4096, prompt=128, repeats=20)
TINY = Shape(_llama("float16", 1, 4, 16, 64, 64), rows=2, tokens=70, prompt=2, repeats=1)


def median_seconds(card: Card, work: Callable[[], object], repeats: int) -> float:
    """Of a few rounds, after one that warms up. Waiting for the device once a round costs next to nothing."""
    rounds = []
    for _ in range(1 + min(repeats, 5)):
        card.wait()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        card.wait()
        rounds.append((time.perf_counter() - started) / repeats)
    return statistics.median(rounds[1:])


def bandwidth(card: Card, shape: Shape) -> float:
    """Bytes a second, as the card is rated. What a plain read reaches is printed too."""
    data = torch.ones(1 << (20 if card.interpreted else 29), device=card.device)
    rated = read = data.nbytes / median_seconds(card, data.sum, shape.repeats)
    if not card.interpreted:
        from triton.testing import get_dram_gbps

        rated = get_dram_gbps(card.device.index) * 1e9
    print(f"Memory bandwidth: {rated / 1e9:.0f} GB/s. Summing a large tensor reads {read / 1e9:.0f} GB/s.")
    return rated


def attention_seconds(card: Card, shape: Shape) -> tuple[int, float, float]:
    """The bytes of one layer's keys and values, and the time of the fused kernel and of gather.

    Both are replayed as graphs, so gather is not charged for its Python. The cache is far larger than the L2.
    """
    from engine.kernels.cuda.attention import PagedAttention

    spec, dtype = shape.spec, getattr(torch, shape.spec.dtype)
    heads = spec.heads, spec.kv_heads, spec.head_size
    layer = AttentionLayer(*heads, spec.head_size**-0.5, dtype, LayerPlace(0, 0))
    kind = AttentionKind(2 * spec.kv_heads * spec.head_size * dtype.itemsize)
    storage, each = SlabStorage(kind.layer_bytes, device=card.device), blocks_for(shape.tokens)
    pool = BlockPool(shape.rows * each, _SLAB_BLOCKS, storage)
    if not pool.reserve(shape.rows * each):
        sys.exit("The GPU has no room for the benchmark's cache.")
    for block in storage.blocks:
        block.view(dtype).normal_()
    scattered = random.sample(range(len(storage.blocks)), len(storage.blocks))
    tables = [AttentionTable(pool, 0, kind) for _ in range(shape.rows)]
    for row, table in enumerate(tables):
        table.blocks = scattered[row * each : (row + 1) * each]
    batch = Batch([Span([0], shape.tokens - 1, [table]) for table in tables], storage)
    qkv = torch.randn(shape.rows, (spec.heads + 2 * spec.kv_heads) * spec.head_size, dtype=dtype, device=card.device)

    paged = PagedAttention(card.device, card.multiprocessors, reserve_bytes(card.multiprocessors, *heads))
    capture = uncaptured if card.interpreted else GraphCapture()
    expected = gather_attention(qkv.float(), layer, batch, panel=spec.head_size)
    # As `--attention gather` runs it. It reads the random keys in its own order, which changes no cost.
    gather = median_seconds(card, capture(lambda: gather_attention(qkv.float(), layer, batch)), shape.repeats)
    paged.bind(batch, shape.rows)
    if not (paged.attention(qkv, layer) - expected).norm() < 0.02 * expected.norm():
        sys.exit("The fused kernel disagrees with gather, so its speed means nothing.")
    fused = median_seconds(card, capture(lambda: paged.attention(qkv, layer)), shape.repeats)
    return shape.rows * shape.tokens * kind.token_bytes, fused, gather


class RandomCheckpoint:
    """Makes up each tensor that is asked for, on the device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device

    def find(self, ending: str) -> None:
        return None

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.ones(shape, dtype=self._dtype, device=self._device)
        return tensor if len(shape) == 1 else tensor.normal_(std=shape[1] ** -0.5)


def step_seconds(card: Card, shape: Shape) -> tuple[int, float]:
    """The bytes that a one-row step must read, and the time of the whole step: scheduling, the model and sampling."""
    spec = shape.spec
    settings = Settings(
        device="cuda",
        speculative="off",
        max_num_seqs=1,
        max_num_batched_tokens=shape.prompt,
        max_model_len=shape.tokens,
    )
    with patch("engine.models.weights.Checkpoint", lambda _: RandomCheckpoint(getattr(torch, spec.dtype), card.device)):
        engine = Engine(settings, Start({}, spec, str(Path()), spec.vocab_size, None))
    prompt = random.choices(range(spec.vocab_size), k=shape.prompt)
    engine.receive(Submit(0, prompt, Sampling(max_tokens=shape.tokens - shape.prompt, temperature=0.0)))

    def step() -> None:
        if failures := engine.step().failures:
            sys.exit(f"A step failed: {failures[0].message}")
        assert engine.busy, "the request outlasts the measurement"

    seconds = median_seconds(card, step, shape.repeats)
    if engine.backend.name != "cuda" or engine.backend.launches["gather"]:
        sys.exit("The engine fell back from the CUDA kernels, for the reason in its warning above.")
    precision = engine.plan.precision
    embeddings = spec.vocab_size * spec.hidden_size * getattr(torch, spec.dtype).itemsize  # one row is read
    cache = blocks_for(shape.prompt) * sum(kind.layer_bytes for kind in spec.layer_kinds(precision))
    return spec.weight_bytes(precision) - embeddings + cache, seconds


def report(name: str, value: float, aim: float, form: str) -> None:
    print(f"  {name:34} {value:>6{form}}   aim {aim:{form}}   {'met' if value >= aim else 'MISSED'}", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy shape, which checks this script and nothing else")
    shape = TINY if parser.parse_args(arguments).tiny else FULL
    card = find_card()
    if not isinstance(card, Card):
        sys.exit(f"This benchmark needs a GPU, but {card.reason}.")
    if card.interpreted and shape is FULL:
        sys.exit("Triton's interpreter can run only --tiny. Unset TRITON_INTERPRET to use a GPU.")
    import triton  # find_card has explained its absence

    random.seed(0)
    torch.manual_seed(0)
    print(f"{card.name}, torch {torch.__version__}, Triton {triton.__version__}, {shape.spec.dtype}")
    if shape is TINY:
        print("These figures are of a toy shape, and say nothing about a GPU.")
    limit = bandwidth(card, shape)

    size, fused, gather = attention_seconds(card, shape)
    print(f"Decode attention, {shape.rows} rows of {shape.tokens:,} tokens: {fused * 1e6:.0f} us a layer, ", end="")
    print(f"{size / fused / 1e9:.0f} GB/s. Gather: {gather * 1e6:.0f} us.")
    report("share of the card's bandwidth", size / fused / limit, ATTENTION_SHARE, ".1%")
    report("times as fast as gather", gather / fused, GATHER_RATIO, ".2f")

    card.release_cached()
    try:
        size, step = step_seconds(card, shape)
    except StartupError as error:
        sys.exit(str(error))
    print(f"One-row step over {size / 1e9:.2f} GB: {step * 1e3:.2f} ms, {1 / step:.1f} tokens/s.")
    report("share of the bandwidth limit", size / step / limit, STEP_SHARE, ".1%")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
