"""Counts a model's parameters and their bytes without its weights, in a process that may have to keep torch out."""

import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import msgspec

from config.errors import StartupError
from engine.models.checkpoints.quantization.scheme import MatrixSize, Scheme, stored_formats
from engine.models.generic.child import ask_child
from engine.models.layers.kind import Floats, Matrix, Tensors
from engine.models.precision import Precision
from engine.models.spec import ModelSpec, StoredParts, StoredSize


class _Counts(NamedTuple):
    """The parameters of a model, but for its embeddings and its head."""

    matrices: Counter[int | None]  # the weights of matrices, by the bits that they are quantized to at load
    others: int


def weight_bytes(spec: ModelSpec, precision: Precision, keeps_quantized: bool = True) -> int:
    """The bytes of the model's parameters in memory.

    Matrices are held at this precision, unless they arrive quantized, and all other parameters in float32.
    """
    stored = spec.stored if keeps_quantized else ()
    vocabulary = (1 if spec.tied_head else 2) * spec.vocab_size * spec.hidden_size
    if spec.generic:
        matrices, others, _ = count_parameters(spec.generic.config, spec.generic.code)
        counts = _Counts(Counter({precision.bits: matrices - vocabulary}), others)
    else:
        counts = _tuned_counts(spec, precision)

    layer_bytes = sum(precision.matrix_bytes(count, bits, spec.hidden_size) for bits, count in counts.matrices.items())
    if quantized := sum(each.weights for each in stored if not each.vocabulary):
        total = counts.matrices.total()
        layer_bytes = layer_bytes * max(0, total - quantized) // total
    vocabulary -= sum(each.weights for each in stored if each.vocabulary)
    vocabulary_bytes = precision.matrix_bytes(vocabulary, precision.vocabulary_bits, spec.hidden_size)
    return layer_bytes + vocabulary_bytes + sum(each.packed_bytes for each in stored) + 4 * counts.others


def _tuned_counts(spec: ModelSpec, precision: Precision) -> _Counts:
    matrices = Counter[int | None]()
    others = 0
    for _, index, tensors in spec.modules():
        for tensor in tensors.values():
            if isinstance(tensor, Floats):
                others += math.prod(tensor.shape)
                continue
            rows = sum(tensor.rows.values()) * (tensor.experts or 1)
            matrices[precision.layer_bits(tensor.use, index, len(spec.layers))] += rows * tensor.columns
            if tensor.bias:
                others += rows
    return _Counts(matrices, others)


def with_stored(spec: ModelSpec, scheme: Scheme | None) -> ModelSpec:
    """Notes which of its matrices a safetensors checkpoint holds quantized."""
    if scheme is None:
        return spec
    if spec.generic:
        _, _, sizes = count_parameters(spec.generic.config, spec.generic.code)
        return msgspec.structs.replace(spec, stored=stored_formats(scheme, sizes, spec.dtype))

    def size_of(matrices: Iterable[MatrixSize]) -> StoredSize:
        totals = stored_formats(scheme, matrices, spec.dtype)
        return sum((StoredSize(each.weights, each.packed_bytes) for each in totals), StoredSize())

    def matrix_size(at: str, matrix: Matrix) -> StoredSize:
        return size_of(matrix_sizes(spec, scheme, f"model.{at}", {"matrix": matrix}))

    sizes = list(_tuned_sizes(spec, scheme))
    embeddings, *output = (each for each in sizes if each.vocabulary)
    parts = locate_stored(spec, size_of([embeddings]), size_of(output), matrix_size)
    return msgspec.structs.replace(spec, stored=stored_formats(scheme, sizes, spec.dtype), stored_parts=parts)


def locate_stored(
    spec: ModelSpec, embeddings: StoredSize, output: StoredSize, matrix_size: Callable[[str, Matrix], StoredSize]
) -> StoredParts:
    """Adds up what is quantized in each layer, with the routed experts apart.

    `matrix_size` tells that of one matrix, from the start of its layer's names.
    """
    layers: dict[int, StoredSize] = {}
    experts: dict[int, StoredSize] = {}
    _, *of_layers = spec.modules()
    for at, index, tensors in of_layers:
        for tensor in tensors.values():
            if isinstance(tensor, Matrix) and (size := matrix_size(at, tensor)).weights:
                sums = experts if is_routed(tensor) else layers
                sums[index] = sums.get(index, StoredSize()) + size
    return StoredParts(embeddings=embeddings, output=output, layers=layers, experts=experts)


def is_routed(matrix: Matrix) -> bool:
    """Whether it stands for a mixture's experts, of which a token passes only a few."""
    return bool(matrix.experts) and matrix.use != "heads"


def _tuned_sizes(spec: ModelSpec, scheme: Scheme) -> Iterator[MatrixSize]:
    yield MatrixSize(f"model.{spec.stems.embeddings}", spec.vocab_size, spec.hidden_size, vocabulary=True)
    if not spec.tied_head:
        yield MatrixSize("lm_head", spec.vocab_size, spec.hidden_size, vocabulary=True)
    for at, _, tensors in spec.modules():
        yield from matrix_sizes(spec, scheme, f"model.{at}", tensors)


def matrix_sizes(spec: ModelSpec, scheme: Scheme, at: str, tensors: Tensors) -> Iterator[MatrixSize]:
    """The size of each matrix that may stay quantized, under the name that the scheme lists for it, if any."""
    for tensor in tensors.values():
        if isinstance(tensor, Matrix) and not tensor.widened:
            for role, rows in tensor.rows.items():
                modules = [at + each[role].format(0) for each in (spec.names, *spec.other_names) if role in each]
                module = next(filter(scheme.lists, modules), modules[0])
                yield MatrixSize(module, rows * (tensor.experts or 1), tensor.columns)


@cache
def count_parameters(config: str, code: str | None = None) -> tuple[int, int, list[MatrixSize]]:
    """Counts a generic model's parameters: those in packed matrices, the others, and the size of each such matrix.

    That needs torch, so a process that has blocked its import asks a child.
    """
    if sys.modules.get("torch", True) is not None:
        from engine.models.generic.building import count_on_meta

        return count_on_meta(config, code)
    packed, others, sizes = json.loads(ask_child(__name__, config, *([code] if code else [])))
    return packed, others, [MatrixSize(*size) for size in sizes]


if __name__ == "__main__":
    try:
        print(json.dumps(count_parameters(sys.stdin.read(), *sys.argv[1:])))
    except StartupError as error:
        sys.exit(str(error))
