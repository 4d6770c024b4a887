"""Finds the type of a checkpoint's floats from the headers of its files. Needs no torch."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from config.errors import StartupError
from engine.models.checkpoints.shards import shard_files
from engine.models.precision import DType, common_dtype

_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}


def dtype_in_folder(folder: Path) -> DType | None:
    """Returns the type of the floats of the checkpoint in a folder, as `dtype_in_files` does."""
    try:
        shards = shard_files(folder)
    except StartupError:
        return None
    return dtype_in_files(folder / shard for shard in shards)


def dtype_in_files(files: Iterable[Path]) -> DType | None:
    """The type that holds the matrices that these safetensors files store as floats.

    None if there are none, or a file cannot be read. Whatever is wrong with the files, loading them says.
    """
    floats = Counter[DType]()  # how many weights are stored in each type
    total = 0  # with the quantized ones
    try:
        for path in files:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    shape = tensor.get_shape()
                    # Norms, biases and the scales of quantized matrices are often wider than the model's own type.
                    if len(shape) < 2 or "scale" in name.rpartition(".")[2]:
                        continue
                    total += math.prod(shape)
                    if dtype := _DTYPES.get(tensor.get_dtype()):
                        floats[dtype] += math.prod(shape)
    except (OSError, SafetensorError):
        return None
    if not floats:
        return None
    return common_dtype(floats, total) or max(sorted(floats), key=lambda dtype: floats[dtype])
