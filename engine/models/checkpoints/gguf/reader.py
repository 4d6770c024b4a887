"""Reads the tensors of a GGUF file or split set, a few rows at a time."""

import mmap
import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from config.errors import StartupError
from engine.kernels.weight import Codes, Quantized, Weight, reordered
from engine.models.checkpoints.gguf.blocks import unpack
from engine.models.checkpoints.gguf.formats import FORMATS
from engine.models.checkpoints.gguf.header import FLOAT_TYPES, TensorInfo, read_header, same_shape
from engine.models.layers.attention import Attention
from engine.models.spec import ModelSpec

Order = NDArray[np.int64]  # the stored row for each of ours
_REUSED_BYTES = 16 << 20


class Gguf:
    mixes_floats = has_norm_offsets = True

    def __init__(self, path: Path, spec: ModelSpec) -> None:
        self._path, self._tensors = path, read_header(path).tensors
        self._orders = _rotary_orders(spec) if spec.paired_rows else {}
        # glibc keeps freed memory in proportion to the largest block that it has had back. Without such a block, it
        # returns each piece's few megabytes to the system, and page faults make unpacking four times as slow.
        np.empty(_REUSED_BYTES, np.uint8)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def find(self, ending: str) -> str | None:
        return ending if ending in self._tensors else None

    def matrix(
        self, name: str, rows: int, columns: int, expert: tuple[int, int] | None = None, transposed: bool = False
    ) -> Weight:
        info, order = self._info(name, (expert[1], rows, columns) if expert else (rows, columns)), self._order(name)
        if expert:
            size = info.bytes // expert[1]
            info = info._replace(offset=info.offset + expert[0] * size, shape=(rows, columns), bytes=size)
        weight = _mapped(info).view(rows, columns) if info.type in FLOAT_TYPES else _quantized(info, rows, columns)
        return weight if order is None else reordered(weight, torch.from_numpy(order))

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        info, order = self._info(name, shape), self._order(name)
        if info.type in FLOAT_TYPES:
            tensor = _mapped(info)
        else:
            columns = info.shape[-1]
            tensor = _quantized(info, int(np.prod(shape)) // columns, columns).widened(torch.float32)
        return tensor.view(shape) if order is None else tensor.view(shape)[torch.from_numpy(order)]

    def _info(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        """The file may have been replaced since the spec was read from it."""
        info = self._tensors.get(name)
        if info is None or not same_shape(info.shape, shape) or info.type not in FLOAT_TYPES.keys() | FORMATS.keys():
            raise StartupError(f"{self._path} has no readable tensor named {name} with the shape {list(shape)}.")
        return info

    def _order(self, name: str) -> Order | None:
        return self._orders.get(name.rpartition(".")[0])


def _rotary_orders(spec: ModelSpec) -> dict[str, Order]:
    """For each module with queries or keys. We rotate a head's first half with its second, and the file neighbours.

    Its layers without RoPE are reordered too, which only an adapter would notice.
    """
    orders: dict[str, Order] = {}
    for index, layer in enumerate(spec.layers):
        if not isinstance(mixer := layer.mixer, Attention):
            continue
        plain, dims = np.arange(mixer.head_size), mixer.rope.dims if mixer.rope else mixer.head_size
        paired = np.concatenate([plain[:dims:2], plain[1:dims:2], plain[dims:]])
        parts = [("query", mixer.heads, paired), ("key", mixer.kv_heads, paired)]
        if spec.names["value"] == spec.names["key"]:
            parts.append(("value", mixer.kv_heads, plain))
        for role, heads, head in parts:
            module = f"{spec.stems.layers}.{index}.{spec.names[role]}"
            before = orders.get(module, plain[:0])
            own = len(before) + np.arange(heads)[:, None] * mixer.head_size + head
            orders[module] = np.concatenate([before, own.reshape(-1)])
    return orders


def _quantized(info: TensorInfo, rows: int, columns: int) -> Quantized:
    row_bytes = info.bytes // rows

    def read(start: int, stop: int) -> Codes:
        return unpack(info.type, _read_rows(info, row_bytes, start, stop))

    return Quantized(FORMATS[info.type], (rows, columns), read)


def _read_rows(info: TensorInfo, row_bytes: int, start: int, stop: int) -> NDArray[np.uint8]:
    rows = np.empty((stop - start, row_bytes), np.uint8)
    left, at = rows.data.cast("B"), info.offset + start * row_bytes
    try:
        with open(info.file, "rb", buffering=0) as file:
            while left:
                if not (count := os.preadv(file.fileno(), [left], at)):
                    raise StartupError(f"{info.file} was cut short while it was being read.")
                left, at = left[count:], at + count
    except OSError as error:
        raise StartupError(f"Cannot read the weights in {info.file}: {error.strerror}.") from error
    return rows


def _mapped(info: TensorInfo) -> torch.Tensor:
    """It maps its own part of the file, and its pages stop counting as ours once it is dropped."""
    skipped = info.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with open(info.file, "rb") as file:
            pages = mmap.mmap(
                file.fileno(), skipped + info.bytes, access=mmap.ACCESS_COPY, offset=info.offset - skipped
            )
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read the weights in {info.file}: {error}") from error
    return torch.frombuffer(pages, dtype=getattr(torch, FLOAT_TYPES[info.type]), offset=skipped)
