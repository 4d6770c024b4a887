"""The tensors in the shards of a safetensors checkpoint, by name."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from config.errors import StartupError
from engine.models.checkpoints.shards import FLOATS, shard_files

_SMALL = 1 << 16  # values. A tensor up to this size is cheaper to copy than to map.
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "U32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in its file, and the means to read some of its rows.

    The safetensors library would read all of a tensor for any slice of it, or else map it.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    at: int  # its first byte in the file

    def rows(self, start: int, stop: int) -> torch.Tensor:
        return self._read(self._at_row(start), (stop - start, *self.shape[1:]))

    def whole(self) -> torch.Tensor:
        return self._read(self.at, self.shape)

    def row(self, index: int) -> "StoredTensor":
        """Returns one entry along the first dimension, such as one expert of a stack, without reading it."""
        return replace(self, shape=self.shape[1:], at=self._at_row(index))

    def mapped(self) -> torch.Tensor:
        """Returns the tensor mapped from its file, whose pages stop counting as ours once it is dropped."""
        if self.dtype in FLOATS and 0 < math.prod(self.shape) <= _SMALL:
            return self.whole()
        with safe_open(self.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor

    def _at_row(self, index: int) -> int:
        return self.at + index * math.prod(self.shape[1:]) * _DTYPES[self.dtype].itemsize

    def _read(self, at: int, shape: tuple[int, ...]) -> torch.Tensor:
        dtype = _DTYPES[self.dtype]
        data = np.fromfile(self.path, np.uint8, math.prod(shape) * dtype.itemsize, offset=at)
        return torch.from_numpy(data).view(dtype).view(shape)


class TensorFiles(dict[str, StoredTensor]):
    """The tensors of the checkpoint in a folder, by name. Looking up an absent one raises StartupError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for path in sorted(folder / shard for shard in shard_files(folder)):
            start, header = _header(path)
            for name, entry in header.items():
                at = start + entry["data_offsets"][0]
                self[name] = StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, at)

    def __missing__(self, name: str) -> StoredTensor:
        raise StartupError(f"The checkpoint in {self._folder} has no tensor named {name}.")


def misshapen(name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> StartupError:
    """Returns the error for a tensor whose shape is not the one that the config implies."""
    return StartupError(f"{name} has the shape {list(stored)}, but the config implies {list(implied)}.")


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Returns where a file's data starts, and the header's entry for each tensor."""
    try:
        with safe_open(path, "pt") as checked, path.open("rb") as file:  # the library checks every size and offset
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            return 8 + length, {name: header[name] for name in checked.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read the weights in {path}: {error}") from error
