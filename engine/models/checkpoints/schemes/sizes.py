"""Adds up what a scheme makes of a model's matrices."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from engine.kernels.quantized_format import Format, ScaleType, Stored
from engine.models.checkpoints.schemes.scheme import Scheme


class MatrixSize(NamedTuple):
    module: str  # as a checkpoint names it. One expert stands for all of its layer's, and has all their rows.
    rows: int
    inputs: int
    vocabulary: bool = False


def stored_formats(scheme: Scheme, matrices: Iterable[MatrixSize], dtype: ScaleType) -> tuple[Stored, ...]:
    """`dtype` is the model's own."""
    weights, packed = Counter[tuple[Format, bool]](), Counter[tuple[Format, bool]]()
    for module, rows, inputs, vocabulary in matrices:
        if encoding := scheme.expected(module, inputs):
            form = encoding.format(encoding.scale or dtype, encoding.symmetric)
            weights[form, vocabulary] += rows * inputs
            packed[form, vocabulary] += rows * form.row_bytes(inputs)
    return tuple(Stored(key[0], count, packed[key], key[1]) for key, count in weights.items())
