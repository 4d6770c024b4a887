"""The fewest bytes and operations that a model's steps need, from its spec alone. Floats have 16 bits."""

import math

from benchmarks.random_checkpoint import StoredFormats
from cache.layout import AttentionKind
from engine.kernels.interface import Routing
from engine.kernels.quantized_format import Format
from engine.models.layers.attention import Attention
from engine.models.layers.experts import Experts
from engine.models.layers.kind import Kind, Matrix
from engine.models.precision import Precision
from engine.models.spec import ModelSpec


def row_bytes(form: Format | None, inputs: int) -> int:
    """The bytes in a row of a matrix, quantized or of floats."""
    return 2 * inputs if form is None else form.row_bytes(inputs)


def used_experts(routing: Routing, rows: int) -> float:
    """How many different experts so many rows choose on average, if they choose evenly."""
    return routing.experts * (1 - (1 - routing.chosen / routing.experts) ** rows)


def decode_bytes(spec: ModelSpec, formats: StoredFormats, rows: int, history: int) -> float:
    """What a decode step must move: the weights that it uses, the keys and values, and each state both ways."""
    hidden = spec.hidden_size
    total: float = spec.vocab_size * row_bytes(formats.head, hidden)
    for kind in spec.kinds:
        for tensor in kind.tensors(hidden).values():
            if isinstance(tensor, Matrix):
                total += _used_rows(kind, tensor, rows) * row_bytes(formats.layers, tensor.columns)
            else:
                total += 2 * math.prod(tensor.shape)
        for kept in kind.cache(hidden, Precision(spec.dtype), 0):
            if isinstance(kept, AttentionKind):
                total += rows * min(history, kept.window or history) * kept.token_bytes
            else:
                total += rows * 2 * kept.layer_bytes
    return total


def prompt_operations(spec: ModelSpec, tokens: int) -> float:
    """The operations of a prompt's products and of its attention. Only its last token needs the last sublayer."""
    total = 0.0
    for kind in spec.kinds[:-1]:
        for tensor in kind.tensors(spec.hidden_size).values():
            if isinstance(tensor, Matrix):
                total += 2 * tokens * _used_rows(kind, tensor, 1) * tensor.columns
        if isinstance(kind, Attention):
            pairs = sum(min(seen, kind.window or seen) for seen in range(1, tokens + 1))
            total += 4 * pairs * kind.heads * kind.head_size
    return total


def _used_rows(kind: Kind, matrix: Matrix, rows: int) -> float:
    """The rows of weights that a step of so many rows reads, in a matrix or in a stack of them."""
    if matrix.experts and isinstance(kind, Experts):
        return sum(matrix.rows.values()) * used_experts(kind.routing, rows)
    return sum(matrix.rows.values()) * (matrix.experts or 1)
