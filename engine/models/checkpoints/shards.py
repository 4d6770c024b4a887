"""Tells which safetensors files a folder's checkpoint has, and which tensors they hold. Needs no torch.

A checkpoint is either one file, or several shards with an index that says where each tensor is.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from config.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

# Groups of safetensors' names for types.
FLOATS = ("BF16", "F16", "F32", "F64")  # of tensors that are not quantized
SCALES = ("BF16", "F16", "F32")
EXPONENTS = ("U8", "F8_E8M0")  # scales that are powers of two, stored as their exponent plus 127
INT32S = ("I32", "U32")  # the words that codes are packed in


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def read_index(folder: Path) -> Mapping[str, str] | None:
    """Returns the file of each tensor, or None if there is no index. Raises StartupError if it cannot be read."""
    path = folder / INDEX
    if not path.is_file():
        return None
    try:
        return _parse_index(path.read_bytes())
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a valid safetensors index: {error}") from error


@lru_cache(maxsize=2)  # a start asks many times, and the index of a mixture of experts has megabytes
def _parse_index(text: bytes) -> Mapping[str, str]:
    return msgspec.convert(json.loads(text), _Index).weight_map


def shard_files(folder: Path) -> list[str]:
    """Returns the sorted names of the files that should hold the weights, whether they exist or not."""
    index = read_index(folder)
    return [SINGLE_FILE] if index is None else sorted(set(index.values()))


def tensor_locations(folder: Path) -> Mapping[str, str] | None:
    """Returns the file of each tensor, from the index or else from the single file's header.

    Returns None if neither can be read. Loading the weights says what is wrong with them.
    """
    try:
        index = read_index(folder)
        if index is not None:
            return index
        with safe_open(folder / SINGLE_FILE, "numpy") as file:
            return dict.fromkeys(file.keys(), SINGLE_FILE)
    except (StartupError, OSError, SafetensorError):
        return None
