"""Attention, steps and a prompt on a GPU, beside its limits and transformers, for random weights of Llama 3 8B's shape.

python -m benchmarks.gpu [--tiny]
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.random_model import SHAPES, llama, random_engine, start_after
from cache.layout import AttentionKind, LayerPlace, blocks_for
from cache.pool import BlockPool
from cache.storage import SlabStorage
from cache.views import BlockList
from config.errors import StartupError
from engine.core import Engine
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.card import Card, find_card
from engine.kernels.cuda.graphs import GraphCapture, uncaptured
from engine.kernels.cuda.workspace import reserve_bytes
from engine.kernels.interface import AttentionLayer
from engine.kernels.reference.gather import gather_attention
from engine.messages import Submit
from engine.models.layers.dense import DenseMlp
from engine.models.parameter_count import weight_bytes
from engine.models.precision import DTYPE_BYTES
from engine.models.spec import ModelSpec
from engine.sampling import Sampling

ATTENTION_SHARE = 0.80
GATHER_RATIO = 3.0
STEP_SHARE = 0.75
_SHORT = 32  # tokens before a short row
_SLAB_BLOCKS = 500  # so that rows cross slabs


class GpuShape(NamedTuple):
    """The model and the sizes at which it is measured."""

    spec: ModelSpec
    rows: int  # of decode attention
    tokens: int  # in each of them
    prompt: int
    repeats: int


FULL = GpuShape(SHAPES["llama-3-8b"], rows=32, tokens=4096, prompt=2048, repeats=20)
TINY = GpuShape(
    llama("float16", layers=1, heads=4, kv_heads=1, head_size=16, inner=64, vocabulary=64, tied=False),
    rows=2,
    tokens=64,
    prompt=4,
    repeats=1,
)


def median_seconds(card: Card, work: Callable[[], object], repeats: int) -> float:
    """The time of one call of `work`: the median of a few rounds, after one that warms up.

    Waiting for the device once a round costs next to nothing.
    """
    rounds = []
    for _ in range(1 + min(repeats, 5)):
        card.wait()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        card.wait()
        rounds.append((time.perf_counter() - started) / repeats)
    return statistics.median(rounds[1:])


def bandwidth(card: Card, shape: GpuShape) -> float:
    """The card's rated bandwidth, in bytes a second. What a plain read reaches is printed too."""
    data = torch.ones(1 << (20 if card.interpreted else 29), device=card.device)
    rated = read = data.nbytes / median_seconds(card, data.sum, shape.repeats)
    if not card.interpreted:
        from triton.testing import get_dram_gbps

        rated = get_dram_gbps(card.device.index) * 1e9
    print(f"Memory bandwidth: {rated / 1e9:.0f} GB/s. Summing a large tensor reads {read / 1e9:.0f} GB/s.")
    return rated


def attention_seconds(card: Card, shape: GpuShape) -> tuple[int, float, float]:
    """Returns the bytes of one layer's keys and values, and the time of the fused kernel and of gather.

    Both are replayed as graphs, so gather is not charged for its Python. The cache is far larger than the L2.
    """
    from engine.kernels.cuda.attention import PagedAttention

    own = shape.spec.attentions[0]
    dtype = getattr(torch, shape.spec.dtype)
    heads = own.heads, own.kv_heads, own.head_size
    layer = AttentionLayer(*heads, own.head_size**-0.5, dtype, LayerPlace(0, 0))
    kind = AttentionKind(2 * own.kv_heads * own.head_size * dtype.itemsize)
    storage = SlabStorage(kind.layer_bytes, device=card.device)
    per_row = blocks_for(shape.tokens)
    pool = BlockPool(shape.rows * per_row, _SLAB_BLOCKS, storage)
    if not pool.reserve(shape.rows * per_row):
        sys.exit("The GPU has no room for the benchmark's cache.")
    for block in storage.blocks:
        block.view(dtype).normal_()
    scattered = random.sample(range(len(storage.blocks)), len(storage.blocks))
    tables = [BlockList(0, scattered[row * per_row : (row + 1) * per_row]) for row in range(shape.rows)]
    batch = Batch([Span([0], shape.tokens - 1, [table]) for table in tables], storage)
    qkv = torch.randn(shape.rows, (own.heads + 2 * own.kv_heads) * own.head_size, dtype=dtype, device=card.device)

    paged = PagedAttention(card, reserve_bytes(card.multiprocessors, *heads))
    capture = uncaptured if card.interpreted else GraphCapture()
    expected = gather_attention(qkv.float(), layer, batch, panel=own.head_size)
    # As `--attention gather` runs it. It reads the random keys in its own order, which changes no cost.
    gather = median_seconds(card, capture(lambda: gather_attention(qkv.float(), layer, batch)), shape.repeats)
    paged.bind(batch, shape.rows)
    if not (paged.attention(qkv, layer) - expected).norm() < 0.02 * expected.norm():
        sys.exit("The fused kernel disagrees with gather, so its speed means nothing.")
    fused = median_seconds(card, capture(lambda: paged.attention(qkv, layer)), shape.repeats)
    return shape.rows * shape.tokens * kind.token_bytes, fused, gather


def matrix_rate(card: Card, shape: GpuShape) -> float:
    """Operations a second in one large product."""
    size = 64 if card.interpreted else 8192
    a, b = torch.randn(2, size, size, dtype=getattr(torch, shape.spec.dtype), device=card.device)
    rate = 2 * size**3 / median_seconds(card, lambda: a @ b.T, shape.repeats)
    print(f"A large matrix product: {rate / 1e12:.0f} TFLOP/s.")
    return rate


def step(engine: Engine) -> None:
    """Runs a step, and ends the benchmark if it fails or does not use the CUDA kernels."""
    if failures := engine.step().failures:
        sys.exit(f"A step failed: {failures[0].message}")
    if engine.backend.name != "cuda" or engine.backend.launches["gather"]:
        sys.exit("The engine fell back from the CUDA kernels, for the reason in its warning above.")


def decode_seconds(card: Card, engine: Engine, rows: int, history: int, repeats: int, temperature: float = 0) -> float:
    """The time of a whole decode step: scheduling, the model and sampling."""
    start_after(engine, rows, history, temperature=temperature)
    while engine.scheduler.waiting:
        step(engine)
    seconds = median_seconds(card, lambda: step(engine), repeats)
    assert len(engine.scheduler.running) == rows, "the requests outlast the measurement"
    engine.scheduler.abort(0)
    return seconds


def decode_bytes(engine: Engine, spec: ModelSpec, rows: int, history: int) -> int:
    """The fewest bytes that a decode step must read. Of the embeddings, that is a row for each sequence."""
    embeddings = 0 if spec.tied_head else spec.vocab_size * spec.hidden_size * DTYPE_BYTES[spec.dtype]
    cache = rows * blocks_for(history) * engine.plan.layout.block_bytes
    return weight_bytes(spec, engine.plan.precision) - embeddings + cache


def prompt_seconds(card: Card, engine: Engine, shape: GpuShape) -> float:
    def read() -> None:
        prompt = random.choices(range(shape.spec.vocab_size), k=shape.prompt)
        engine.receive(Submit(0, prompt, Sampling(max_tokens=1, temperature=0.0)))
        while engine.busy:
            step(engine)

    return median_seconds(card, read, min(3, shape.repeats))


def _mlp_size(spec: ModelSpec) -> int:
    return next(kind.size for kind in spec.kinds if isinstance(kind, DenseMlp))


def prompt_operations(spec: ModelSpec, tokens: int) -> int:
    """The arithmetic operations that reading a prompt takes."""
    own = spec.attentions[0]
    queries = own.heads * own.head_size
    keys = own.kv_heads * own.head_size
    weights = spec.hidden_size * (2 * queries + 2 * keys + 3 * _mlp_size(spec))
    return len(spec.layers) * 2 * tokens * (weights + tokens * queries)


def peer_seconds(card: Card, shape: GpuShape) -> tuple[float, float]:
    """Times transformers' own Llama, with its default attention and cache: a one-row step, and the prompt."""
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

    spec = shape.spec
    own = shape.spec.attentions[0]
    config = LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=_mlp_size(spec),
        num_hidden_layers=len(spec.layers),
        num_attention_heads=own.heads,
        num_key_value_heads=own.kv_heads,
    )
    with card.device:
        model = AutoModelForCausalLM.from_config(config, dtype=spec.dtype)  # type: ignore[no-untyped-call]
        prompt = torch.randint(spec.vocab_size, (1, shape.prompt))
        cache = DynamicCache()

    def token(tokens: torch.Tensor, cache: DynamicCache) -> int:
        return int(model(tokens, cache=cache, logits_to_keep=1).logits.argmax())

    token(prompt[:, :_SHORT], cache)
    one_row = median_seconds(card, lambda: token(prompt[:, :1], cache), min(5, shape.repeats))
    return one_row, median_seconds(card, lambda: token(prompt, DynamicCache()), min(3, shape.repeats))


def measure_steps(card: Card, shape: GpuShape, limit: float) -> None:
    """Prints the speed of decode steps and of a prompt. `limit` is the card's bandwidth."""
    spec = shape.spec
    rate = matrix_rate(card, shape)
    peer_step, peer_prompt = peer_seconds(card, shape)
    card.release_cached()
    small = {"max_num_seqs": shape.rows, "max_num_batched_tokens": shape.prompt} if card.interpreted else {}
    engine = random_engine(spec, card.device, device="cuda", **small)

    seconds = decode_seconds(card, engine, 1, _SHORT, shape.repeats)
    size = decode_bytes(engine, spec, 1, _SHORT)
    print(f"One-row step over {size / 1e9:.2f} GB: {seconds * 1e3:.2f} ms, {1 / seconds:.1f} tokens/s.")
    report("share of the bandwidth limit", size / seconds / limit, STEP_SHARE, ".1%")
    print(f"  {'times as fast as transformers':34} {peer_step / seconds:6.2f}")
    for history, temperature in (_SHORT, 0.0), (_SHORT, 0.8), (shape.tokens // 2, 0.0):
        seconds = decode_seconds(card, engine, shape.rows, history, shape.repeats, temperature)
        share = decode_bytes(engine, spec, shape.rows, history) / seconds / limit
        sampled = ", sampled" if temperature else ""
        print(f"{shape.rows} rows after {history:,} tokens{sampled}: ", end="")
        print(f"{seconds * 1e3:.2f} ms, {shape.rows / seconds:.0f} tokens/s, {share:.1%} of the bandwidth limit.")
    seconds = prompt_seconds(card, engine, shape)
    share = prompt_operations(spec, shape.prompt) / seconds / rate
    print(
        f"A prompt of {shape.prompt:,} tokens: {seconds * 1e3:.1f} ms, {shape.prompt / seconds:.0f} tokens/s, ", end=""
    )
    print(f"{share:.1%} of the large product's rate.")
    print(f"  {'times as fast as transformers':34} {peer_prompt / seconds:6.2f}")


def report(name: str, value: float, aim: float, form: str) -> None:
    """Prints a figure beside its aim, both in the format `form`."""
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

    from benchmarks import gpu_kernels  # imports Triton

    sizes = gpu_kernels.TINY if shape is TINY else gpu_kernels.FULL
    gpu_kernels.measure(card, sizes, limit, lambda work: median_seconds(card, work, shape.repeats))

    card.release_cached()
    try:
        measure_steps(card, shape, limit)
    except StartupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
