"""Checks a GGUF's tensors against those that its layers declare, and adds their types to the spec. Needs no torch."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

import msgspec

from engine.kernels.quantized_format import FormatTotal
from engine.models.checkpoints.gguf.formats import FORMATS
from engine.models.checkpoints.gguf.header import FLOAT_TYPES, TensorInfo, same_shape
from engine.models.layers.attention import Attention
from engine.models.layers.kind import Floats, Matrix
from engine.models.layers.latent_attention import LatentAttention
from engine.models.precision import DType, common_dtype
from engine.models.refusals import refusal
from engine.models.spec import ModelSpec


class _Declared(NamedTuple):
    name: str
    shape: tuple[int, ...]
    use: Literal["vocabulary", "matrix", "floats"] = "floats"


def with_tensors(spec: ModelSpec, tensors: dict[str, TensorInfo]) -> ModelSpec:
    declared = list(_declared(spec, tensors))
    if lacking := [each.name for each in declared if each.name not in tensors]:
        raise refusal(spec.family, f"it has no tensor named {lacking[0]}")
    if unread := tensors.keys() - {each.name for each in declared}:
        others = f" and {len(unread) - 1} more" * (len(unread) > 1)
        raise refusal(spec.family, f"it has the tensor {min(unread)!r}{others}, which the tuned decoder does not apply")
    floats = Counter[DType]()
    quantized = defaultdict(list)
    for name, shape, use in declared:
        info = tensors[name]
        if not same_shape(info.shape, shape):
            raise refusal(
                spec.family, f"{name} has the shape {list(info.shape)}, but its metadata implies {list(shape)}"
            )
        if info.type not in FLOAT_TYPES and info.type not in FORMATS:
            raise refusal(spec.family, f"{name} is stored as {info.type}, which cannot be read")
        if use != "floats" and info.type in FLOAT_TYPES:
            floats[FLOAT_TYPES[info.type]] += math.prod(shape)
        elif use != "floats":
            quantized[info.type, use == "vocabulary"].append(shape)
    stored = tuple(
        FormatTotal(
            FORMATS[kind],
            sum(map(math.prod, shapes)),
            sum(math.prod(shape[:-1]) * FORMATS[kind].row_bytes(shape[-1]) for shape in shapes),
            vocabulary,
        )
        for (kind, vocabulary), shapes in quantized.items()
    )
    dtype = common_dtype(floats, floats.total() + sum(each.weights for each in stored)) or "bfloat16"
    return msgspec.structs.replace(spec, dtype=dtype, stored=stored)


def _declared(spec: ModelSpec, present: Container[str]) -> Iterator[_Declared]:
    for stem in [spec.stems.embeddings] if spec.tied_head else [spec.stems.embeddings, spec.stems.head]:
        yield _Declared(f"{stem}.weight", (spec.vocab_size, spec.hidden_size), "vocabulary")
    for mixer in spec.attentions:
        if isinstance(mixer, Attention | LatentAttention) and (rope := mixer.rope) and rope.scaling:
            yield from (_Declared(name, (rope.dims // 2,)) for name in rope.scaling.divisors)
    for at, _, tensors in spec.modules():
        for tensor in tensors.values():
            yield from _parts(spec, at, tensor, present)


def _parts(spec: ModelSpec, at: str, tensor: Matrix | Floats, present: Container[str]) -> Iterator[_Declared]:
    if isinstance(tensor, Floats):
        yield _Declared(at + tensor.name(spec.names), tensor.shape)
        return
    stack = (tensor.experts,) if tensor.experts else ()
    names = spec.names_of(next(iter(tensor.rows)), lambda module: f"{at}{module}.weight" in present)
    for name, sizes in tensor.stored(names):
        yield _Declared(
            f"{at}{name}.weight", (*stack, sum(sizes), tensor.columns), "floats" if tensor.widened else "matrix"
        )
        if tensor.bias:
            yield _Declared(f"{at}{name}.bias", (*stack, sum(sizes)))
