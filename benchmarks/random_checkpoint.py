"""Weights that are made up as they are read, so that a model of any size needs no disk and next to no time.

Every tensor is a stretch of one repeating series of random numbers. A token's embedding outweighs all that the layers
add to it. So logits stay finite at any depth, each token chooses its own experts, evenly, and the next token depends
almost only on the last one. That lets drafts be right: a repeated text goes on as before, and the MTP head passes the
embedding through.
"""

import math
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from msgspec.structs import replace

from engine.kernels.quantized_format import Format, FormatTotal
from engine.kernels.weight import Codes, Quantized, Weight
from engine.models.checkpoints.gguf.formats import FORMATS
from engine.models.layers.kind import Matrix, Tensors
from engine.models.parameter_count import is_routed
from engine.models.spec import ModelSpec, StoredParts, StoredSize

_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are alike
_EMBEDDING_SIZE = 256.0  # of its values, where a sublayer's are about 1
_FINE = 8  # the typical fine factor
_MOST_PINNED = 1 << 28  # bytes. Pinning a vocabulary's matrix would take longer than it saves.

AWQ = Format(name="AWQ", bits=4, block=128, offset="float32")


class StoredFormats(NamedTuple):
    """The formats in which a checkpoint has its matrices. None is floats."""

    layers: Format | None = None
    embeddings: Format | None = None
    head: Format | None = None


FLOATS = StoredFormats()
STORED_FORMATS = {
    "bf16": FLOATS,
    "q4_k": StoredFormats(layers=FORMATS["Q4_K"], embeddings=FORMATS["Q4_K"], head=FORMATS["Q6_K"]),
    "awq": StoredFormats(layers=AWQ),
    "mxfp4": StoredFormats(layers=FORMATS["MXFP4"]),
}


class _Series:
    """Some numbers, repeated without end."""

    def __init__(self, period: torch.Tensor, pinned: bool) -> None:
        self._period = period
        self._pinned = pinned
        self._repeated = period

    def stretch(self, first: int, *shape: int) -> torch.Tensor:
        """The numbers from `first` on, as a view that other stretches share."""
        count = math.prod(shape)
        repeated = self._repeated  # another thread may replace it
        if len(repeated) < count + _PERIOD:
            repeated = self._period.repeat(count // _PERIOD + 2)
            if self._pinned and repeated.nbytes <= _MOST_PINNED:
                repeated = repeated.pin_memory()
            self._repeated = repeated
        return repeated.narrow(0, first % _PERIOD, count).view(shape)


class RandomMatrices:
    """Makes matrices on the host, with values of mean 0. Their bytes are `pinned` for a faster way to a GPU."""

    def __init__(self, pinned: bool = False) -> None:
        generator = torch.Generator().manual_seed(0)
        self._normal = torch.randn(_PERIOD, generator=generator)
        self._uniform = torch.rand(_PERIOD, generator=generator)
        self._pinned = pinned
        self._floats: dict[tuple[torch.dtype, float], _Series] = {}
        self._fields: dict[tuple[Format, float], list[_Series | None]] = {}

    def floats(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, size: float) -> torch.Tensor:
        """A tensor whose values have the standard deviation `size`. The same name gives the same values."""
        if (dtype, size) not in self._floats:
            self._floats[dtype, size] = _Series((self._normal * size).to(dtype), self._pinned)
        return self._floats[dtype, size].stretch(zlib.crc32(name.encode()), *shape)

    def quantized(self, name: str, shape: tuple[int, int], form: Format, size: float) -> Quantized:
        """The same for a matrix in a format of integer codes, with or without a table."""
        if (form, size) not in self._fields:
            periods = self._periods(form, size)
            self._fields[form, size] = [None if each is None else _Series(each, self._pinned) for each in periods]
        fields = self._fields[form, size]
        first = zlib.crc32(name.encode())
        inputs = shape[1]
        blocks = math.ceil(inputs / (form.block or inputs))
        groups = math.ceil(inputs / form.group)
        widths = inputs, blocks, blocks, groups, groups

        def read(start: int, stop: int) -> Codes:
            return Codes._make(
                None if series is None else series.stretch(first + start * width, stop - start, width)
                for series, width in zip(fields, widths, strict=True)
            )

        return Quantized(form, shape, read)

    def _periods(self, form: Format, size: float) -> Codes:
        """One period of each field. An offset goes with its scale, so that every group's mean is 0."""
        numbers = torch.tensor(form.table or range(1 << form.bits), dtype=torch.float32)
        spread = 0.5 + self._uniform
        scales = spread * size / numbers.std() / (_FINE if form.fine_scale else 1)

        def typed(values: torch.Tensor, kind: str | None) -> torch.Tensor | None:
            return None if kind is None else values.to(getattr(torch, kind))

        return Codes(
            codes=(self._uniform * len(numbers)).to(torch.uint8),
            scales=scales.to(getattr(torch, form.scale)),
            offsets=typed(-scales * numbers.mean(), form.offset),
            fine_scales=typed(spread * _FINE, form.fine_scale),
            fine_offsets=typed(spread * _FINE, form.fine_offset),
        )


class RandomCheckpoint:
    """A `Checkpoint` that makes up each tensor that is asked for."""

    mixes_floats = False
    has_norm_offsets = True

    def __init__(self, spec: ModelSpec, formats: StoredFormats, pinned: bool) -> None:
        self._spec = spec
        self._formats = formats
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._random = RandomMatrices(pinned)

    def find(self, ending: str) -> str | None:
        return None

    def __contains__(self, name: str) -> bool:
        return True

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """Ones for a vector, such as a norm's weights, and random rows for a router or a convolution."""
        if len(shape) == 1:
            return torch.ones(shape)
        return self._random.floats(name, shape, torch.float32, shape[-1] ** -0.5)

    def matrix(
        self, name: str, rows: int, columns: int, expert: tuple[int, int] | None = None, transposed: bool = False
    ) -> Weight:
        spec = self._spec
        module = name.removesuffix(".weight")
        form = self._formats.layers
        size = columns**-0.5
        if spec.draft_head and module == spec.draft_head.stem + spec.names["head_input"]:
            return torch.eye(rows, columns, dtype=self._dtype) * _EMBEDDING_SIZE  # the embedding's columns come first
        if module.endswith(spec.stems.head):
            form = self._formats.head
        elif module.endswith(spec.stems.embeddings):
            form = self._formats.embeddings
            if not spec.tied_head:
                size = _EMBEDDING_SIZE
        if form is None:
            return self._random.floats(f"{name} {expert}", (rows, columns), self._dtype, size)
        return self._random.quantized(f"{name} {expert}", (rows, columns), form, size)


def stored_as(spec: ModelSpec, formats: StoredFormats) -> ModelSpec:
    """Notes in a spec which matrices its `RandomCheckpoint` has quantized, so that its memory is planned rightly."""
    stored = _totals(formats.layers, (tensors for _, _, tensors in spec.modules()))
    for form in (formats.embeddings, None if spec.tied_head else formats.head):
        if form:
            size = spec.vocab_size * form.row_bytes(spec.hidden_size)
            stored += (FormatTotal(form, spec.vocab_size * spec.hidden_size, size, vocabulary=True),)
    head = spec.draft_head
    if head:
        _, (_, block) = head.modules(spec.hidden_size)
        head = replace(head, stored=_totals(formats.layers, [block]))
    return replace(spec, stored=stored, stored_parts=_parts(spec, formats), draft_head=head)


def _parts(spec: ModelSpec, formats: StoredFormats) -> StoredParts:
    """The same sizes part by part, by which a placement goes."""

    def size_of(form: Format | None, matrices: list[Matrix]) -> StoredSize:
        totals = _totals(form, [{str(place): matrix for place, matrix in enumerate(matrices)}])
        return StoredSize(sum(each.weights for each in totals), sum(each.packed_bytes for each in totals))

    layers = {}
    experts = {}
    for index, layer in enumerate(spec.layers):
        matrices = [each for each in layer.tensors(spec.hidden_size).values() if isinstance(each, Matrix)]
        if formats.layers and matrices:
            layers[index] = size_of(formats.layers, [each for each in matrices if not is_routed(each)])
        if formats.layers and any(map(is_routed, matrices)):
            experts[index] = size_of(formats.layers, [each for each in matrices if is_routed(each)])
    table = [Matrix({"table": spec.vocab_size}, spec.hidden_size)]
    return StoredParts(
        layers=layers,
        experts=experts,
        embeddings=size_of(formats.embeddings, table),
        output=size_of(formats.head, table),
    )


def _totals(form: Format | None, modules: Iterable[Tensors]) -> tuple[FormatTotal, ...]:
    if form is None:
        return ()
    weights = size = 0
    for tensors in modules:
        for tensor in tensors.values():
            if isinstance(tensor, Matrix) and not tensor.widened:
                rows = sum(tensor.rows.values()) * (tensor.experts or 1)
                weights += rows * tensor.columns
                size += rows * form.row_bytes(tensor.columns)
    return (FormatTotal(form, weights, size),)
