"""Compares the kernels and the graphs with the reference back end on a small input, before anything is served."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from cache.layout import BLOCK_TOKENS, LayerPlace
from cache.storage import SlabStorage
from cache.views import BlockList
from config.errors import first_line
from engine.kernels.batch import Batch, Span
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.interface import Activation, Adjustment, AttentionLayer, Backend, Draw, Norm
from engine.kernels.reference.backend import ReferenceBackend
from engine.models.layers.attention import Attention
from engine.models.precision import Precision
from engine.models.spec import ModelSpec
from engine.token_lists import TokenBias

GRAPH_ROWS = 4
_SIZE, _VOCABULARY = 48, 9001
# The most that a row may be off, as a share of its largest value. Rounding stays well below, and faults far above.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_INT8_TOLERANCE = 5e-2
_BLOCKS = [[3, 0, 5, 6, 7, 8, 9, 10, 11], [1], [4, 2]]  # of three sequences, in two slabs
# Each step's (sequence, start, width): prompts, then rows that replay one graph across a block's end, with a draft.
_PROMPTS = [(0, 0, 2), (1, 0, 3), (2, 0, 31)]
_LONG_ROW = [(0, 280, 1), (2, 31, 2)]
_DECODES = [[(0, 2, 1), (1, 3, 1), (2, 31, 1)], [(2, 32, 2), (0, 3, 1)]]

Outputs = dict[str, torch.Tensor]


def check_kernels(backend: CudaBackend, spec: ModelSpec, precision: Precision) -> str | None:
    """What is wrong with the kernels that every path needs, or None. So for the other two checks."""
    dtype, vocabulary = getattr(torch, precision.dtype), max(16, min(spec.vocab_size, _VOCABULARY))
    return _compare(partial(exercise, dtype=dtype, vocabulary=vocabulary), backend, _TOLERANCES[dtype])


def check_attention(backend: CudaBackend, spec: ModelSpec, precision: Precision) -> str | None:
    return _check_layer(backend, spec, precision, [_PROMPTS, _LONG_ROW], replay=False)


def check_graphs(backend: CudaBackend, spec: ModelSpec, precision: Precision) -> str | None:
    return _check_layer(backend, spec, precision, [[(0, 0, 2), (1, 0, 3)], *_DECODES], replay=True)


def exercise(backend: Backend, dtype: torch.dtype, vocabulary: int = _VOCABULARY) -> Outputs:
    """Launches every kernel but attention's."""
    random, device = _randoms(), backend.torch_device
    x, norm = random(3, _SIZE).to(device), Norm((1 + random(_SIZE) / 4).to(device), 1e-5)
    weight, bias = (random(2 * _SIZE, _SIZE) / 7).to(dtype), random(2 * _SIZE)
    outputs = {
        "the norm": backend.norm(x, norm, add_to=x.clone()),
        "a linear layer": backend.linear(weight, bias)(x, norm, add_to=random(3, 2 * _SIZE).to(device)),
        "the embeddings": backend.linear(weight).embed(torch.tensor([5, 0], dtype=torch.int32), 2.0),
    }
    gates: list[tuple[Activation, torch.Tensor | None]] = [("silu", None), ("gelu_tanh", bias)]
    outputs |= {f"the {gate} activation": backend.linear(weight, bias, gate)(x) for gate, bias in gates}

    logits = random(2, vocabulary + 3).to(device)
    rules = [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (2.0, 0, 0.3, 0.0), (2.0, 9, 0.8, 0.3)]
    draws = [Draw(i % 2, *rule, 0x9E3779B97F4A7C15 * (i + 1) % 2**64) for i, rule in enumerate(rules)]
    even = np.full(vocabulary, 0b01010101, np.uint8)
    for less in (1.0, 99.0):  # token 2 gains 30 and is halved, and so wins unless it loses much
        adjustment = Adjustment(even, TokenBias.of({2: 30, 3: 99}), np.array([2]), 2.0, np.array([less]))
        draws.append(Draw(1, 0.0, 0, 1.0, 0.0, 0, adjustment))
    outputs["sampling"] = torch.tensor([token for token, _ in backend.draw(logits, vocabulary, draws)])
    scored = backend.score(logits, vocabulary, [0, 4], 2)()[1]
    outputs["logprobs"] = torch.tensor([scored.value, *(value for _, value in scored.top)])
    return outputs


def _check_layer(
    backend: CudaBackend, spec: ModelSpec, precision: Precision, steps: list[list[tuple[int, int, int]]], replay: bool
) -> str | None:
    """One layer with the model's own heads and types, so that these are the kernels that will serve."""
    own = spec.attentions[0]
    assert isinstance(own, Attention)
    dtype, size = getattr(torch, precision.dtype), own.head_size
    cache = getattr(torch, precision.cache_dtype)
    shape = AttentionLayer(own.heads, own.kv_heads, size, size**-0.5, cache, LayerPlace(0, 0))
    dims = own.rope.dims if own.rope else size // 2 * 2
    block_bytes = -(-BLOCK_TOKENS * 2 * own.kv_heads * precision.head_bytes(size) // 64) * 64

    def run(backend: Backend) -> Outputs:
        random, device = _randoms(), backend.torch_device
        storage = SlabStorage(block_bytes, device=device)
        if not (storage.grow(5, insist=True) and storage.grow(7, insist=True)):
            raise MemoryError("there is no room for a few blocks")
        tables = [BlockList(0, blocks) for blocks in _BLOCKS]
        norm = Norm((1 + random(size) / 4).to(device), 1e-5) if own.head_norms else None
        layer = replace(shape, query_norm=norm, key_norm=norm)
        weight = random((own.heads + 2 * own.kv_heads) * size, _SIZE) / 7
        into = backend.linear(weight.to(dtype), for_attention=True)
        out = backend.linear((random(_SIZE, own.heads * size) * (own.heads * size) ** -0.5).to(dtype))
        frequencies = (0.9 ** torch.arange(dims // 2)).to(device)

        def layers(batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
            x, rotation = inputs
            qkv = into(x)
            backend.rope_and_store(qkv, rotation, layer, batch)
            return x.copy_(out(backend.attention(qkv, layer, batch)))

        through, outputs = backend.replayed(layers) if replay else layers, []
        for step in steps:
            batch = Batch([Span([0] * width, start, [tables[which]]) for which, start, width in step], storage)
            inputs = [random(len(batch.tokens), _SIZE).to(device), backend.rotation(batch.positions, frequencies, 1.0)]
            outputs.append(through(batch, inputs).clone())
        return {f"step {number}": output for number, output in enumerate(outputs, 1)}

    return _compare(run, backend, max(_TOLERANCES[dtype], _INT8_TOLERANCE * precision.int8_cache))


def _compare(run: Callable[[Backend], Outputs], backend: CudaBackend, tolerance: float) -> str | None:
    expected = run(ReferenceBackend())
    try:
        found = {name: output.cpu() for name, output in run(backend).items()}
    except Exception as error:  # such as Triton finding no C compiler
        return first_line(error)
    for name, theirs in expected.items():
        allowed = tolerance * theirs.abs().amax(-1, keepdim=True) if theirs.is_floating_point() else 0
        if not ((found[name] - theirs).abs() <= allowed).all():
            return f"the result of {name} differs from the reference"
    return None


def _randoms() -> Callable[..., torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)
