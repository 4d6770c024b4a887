"""Reads a safetensors checkpoint, sharded or not, one tensor at a time."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from config.errors import StartupError


class Checkpoint:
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
                    self._files |= dict.fromkeys(file.keys(), folder / shard)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {folder / shard}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor maps the file, and its pages stop counting as ours once it is dropped."""
        if name not in self._files:
            raise StartupError(f"The checkpoint in {self._folder} has no tensor named {name}.")
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {list(tensor.shape)}, but the config implies {list(shape)}.")
        return tensor
