"""Engines with random weights in a published model's shape, for machines that cannot download one."""

import random
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from msgspec.structs import replace

from benchmarks.random_checkpoint import FLOATS, RandomCheckpoint, StoredFormats, stored_as
from config.settings import Settings
from engine.core import Engine
from engine.messages import GeneratorModel, Start, Submit
from engine.models.families.llama import NAMES
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.precision import DType
from engine.models.rope_spec import Rope
from engine.models.spec import Layer, ModelSpec
from engine.sampling import Sampling


def llama(
    dtype: DType, layers: int, heads: int, kv_heads: int, head_size: int, inner: int, vocabulary: int, tied: bool
) -> ModelSpec:
    """Describes a Llama of these sizes. `inner` is the size of its MLP."""
    attention = Attention(heads, kv_heads, head_size, rope=Rope(500_000.0, head_size))
    return ModelSpec(
        family="llama",
        dtype=dtype,
        context=8192,
        vocab_size=vocabulary,
        hidden_size=heads * head_size,
        layers=(Layer(attention, DenseMlp(inner)),) * layers,
        names=NAMES,
        tied_head=tied,
        norm_eps=1e-5,
    )


SHAPES = {
    "smollm2-360m": llama(
        "bfloat16", layers=32, heads=15, kv_heads=5, head_size=64, inner=2560, vocabulary=49_152, tied=True
    ),
    "smollm2-1.7b": llama(
        "bfloat16", layers=24, heads=32, kv_heads=32, head_size=64, inner=8192, vocabulary=49_152, tied=True
    ),
    "llama-3-8b": llama(
        "bfloat16", layers=32, heads=32, kv_heads=8, head_size=128, inner=14_336, vocabulary=128_256, tied=False
    ),
}


def random_engine(
    spec: ModelSpec, formats: StoredFormats = FLOATS, speculative: str = "off", **settings: Any
) -> Engine:
    """An engine whose weights are made up, and never read from a file."""
    chosen = Settings(speculative=speculative, **settings)
    spec = replace(stored_as(spec, formats), drafts_itself=speculative == "mtp")
    checkpoint = RandomCheckpoint(spec, formats, pinned=chosen.device == "cuda" and torch.cuda.is_available())
    with patch("engine.models.decoder.open_checkpoint", lambda *_: checkpoint):
        return Engine(chosen, Start({}, GeneratorModel(spec, str(Path()), spec.vocab_size)))


def start_after(engine: Engine, sequences: int, history: int, unread: int = 1) -> None:
    """Submits sequences, as request 0, whose first `history` tokens hit made-up blocks: reading them takes too long."""
    engine.pool.drop_cached()
    cache = engine.scheduler.cache
    length = history + unread
    dtype = getattr(torch, engine.plan.precision.dtype)
    noise = torch.randn(engine.plan.layout.block_bytes // dtype.itemsize, dtype=dtype).to(engine.backend.torch_device)
    noise.view(torch.int16).bitwise_and_(-2)  # in a cache of integers, the lowest bits could spell a scale of NaN
    for seed in range(sequences):
        fields = Sampling(max_tokens=engine.plan.max_model_len - length, seed=seed, temperature=0.0)
        tokens = random.Random(seed).choices(range(engine.executor.vocabulary), k=length)  # each has its own experts
        engine.scheduler.submit(Submit(0, tokens, fields))
    for sequence in engine.scheduler.waiting:
        cache.open(sequence.tables, sequence.tokens, 0)
        if not cache.extend(sequence.tables, 0, history, []):
            sys.exit("There is no room for the benchmark's cache.")
        for block in sequence.tables.blocks():
            engine.storage.blocks[block].view(dtype).copy_(noise)
        cache.commit(sequence.tables, sequence.tokens, history)
        cache.close(sequence.tables)
