"""Reads a safetensors checkpoint, sharded or not, one tensor at a time."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from config.errors import StartupError
from engine.kernels.weight import Weight


class Safetensors:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = folder / "model.safetensors.index.json"
        try:
            shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        except (ValueError, KeyError) as error:
            raise StartupError(f"{index} is not an index of safetensors shards: {error}") from error
        self._files: dict[str, Path] = {}
        for shard in sorted(set(shards)):
            try:
                with safe_open(folder / shard, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._files[name] = folder / shard
                        stored = file.get_slice(name).get_dtype()
                        if name.endswith("weight") and stored not in ("BF16", "F16", "F32", "F64"):
                            raise StartupError(f"{name} is stored as {stored}, a quantization that cannot be read.")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {folder / shard}: {error}") from error

    def find(self, ending: str) -> str | None:
        names = [name for name in self._files if f".{name}".endswith(f".{ending}")]
        return min(names, key=lambda name: ("language_model" not in name, len(name)), default=None)

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        return self.floats(name, rows, columns)

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor maps the file, and its pages stop counting as ours once it is dropped."""
        if name not in self._files:
            raise StartupError(f"The checkpoint in {self._folder} has no tensor named {name}.")
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {list(tensor.shape)}, but the config implies {list(shape)}.")
        return tensor
