"""Counts a model's parameters and their bytes without its weights, in a process that may have to keep torch out."""

import json
import math
import sys
from collections import Counter
from collections.abc import Iterator
from functools import cache

import msgspec

from config.errors import StartupError
from engine.models.checkpoints.quantization.scheme import MatrixSize, Scheme, stored_formats
from engine.models.generic.child import ask_child
from engine.models.layers.kind import Floats, Matrix, Tensors
from engine.models.precision import Precision
from engine.models.spec import ModelSpec


def weight_bytes(spec: ModelSpec, precision: Precision, keeps_quantized: bool = True) -> int:
    """Matrices are held at this precision, unless they arrive quantized, and all other parameters in float32."""
    hidden, stored = spec.hidden_size, spec.stored if keeps_quantized else ()
    vocabulary = (1 if spec.tied_head else 2) * spec.vocab_size * spec.hidden_size
    packed, others = Counter[int | None](), 0
    if spec.generic:
        matrices, others, _ = count_parameters(spec.generic.config, spec.generic.code)
        packed[precision.bits] += matrices - vocabulary
    for _, index, tensors in () if spec.generic else spec.modules():
        for tensor in tensors.values():
            if isinstance(tensor, Floats):
                others += math.prod(tensor.shape)
            else:
                rows = sum(tensor.rows.values()) * (tensor.experts or 1)
                packed[precision.layer_bits(tensor.use, index, len(spec.layers))] += rows * tensor.columns
                others += rows * tensor.bias
    floats = sum(precision.matrix_bytes(count, bits, hidden) for bits, count in packed.items())
    if quantized := sum(each.weights for each in stored if not each.vocabulary):
        floats = floats * max(0, packed.total() - quantized) // packed.total()
    vocabulary -= sum(each.weights for each in stored if each.vocabulary)
    floats += precision.matrix_bytes(vocabulary, precision.vocabulary_bits, hidden)
    return floats + sum(each.packed_bytes for each in stored) + others * 4


def with_stored(spec: ModelSpec, scheme: Scheme | None) -> ModelSpec:
    """Notes which of its matrices a safetensors checkpoint holds quantized."""
    if scheme is None:
        return spec
    sizes = count_parameters(spec.generic.config, spec.generic.code)[2] if spec.generic else _tuned_sizes(spec, scheme)
    return msgspec.structs.replace(spec, stored=stored_formats(scheme, sizes, spec.dtype))


def _tuned_sizes(spec: ModelSpec, scheme: Scheme) -> Iterator[MatrixSize]:
    for module in [f"model.{spec.stems.embeddings}"] + ["lm_head"] * (not spec.tied_head):
        yield MatrixSize(module, spec.vocab_size, spec.hidden_size, vocabulary=True)
    for at, _, tensors in spec.modules():
        yield from matrix_sizes(spec, scheme, f"model.{at}", tensors)


def matrix_sizes(spec: ModelSpec, scheme: Scheme, at: str, tensors: Tensors) -> Iterator[MatrixSize]:
    """Of those that may stay quantized."""
    for tensor in tensors.values():
        if isinstance(tensor, Matrix) and not tensor.widened:
            for role, rows in tensor.rows.items():
                modules = [at + each[role].format(0) for each in (spec.names, *spec.other_names) if role in each]
                module = next(filter(scheme.lists, modules), modules[0])
                yield MatrixSize(module, rows * (tensor.experts or 1), tensor.columns)


@cache
def count_parameters(config: str, code: str | None = None) -> tuple[int, int, list[MatrixSize]]:
    """A generic model's: those in packed matrices, the others, and the size of each of those matrices."""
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
