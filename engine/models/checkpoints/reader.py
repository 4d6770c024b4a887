"""What the loader needs of a container of weights, and the reader for a path."""

from pathlib import Path
from typing import Protocol

import torch

from engine.kernels.weight import Weight
from engine.models.checkpoints.gguf.header import is_gguf
from engine.models.checkpoints.gguf.reader import Gguf
from engine.models.checkpoints.safetensors import Safetensors
from engine.models.spec import ModelSpec


class Checkpoint(Protocol):
    """A container of weights. Reading a tensor that is absent, or has another shape, raises StartupError."""

    mixes_floats: bool  # a matrix whose type is not the model's was meant to keep it
    has_norm_offsets: bool  # its writer has added the family's `norm_offset` to the norms' weights

    def find(self, ending: str) -> str | None:
        """Returns the name that ends so, whatever the text model's prefix is. It passes over other towers' tensors."""

    def __contains__(self, name: str) -> bool: ...

    def matrix(
        self, name: str, rows: int, columns: int, expert: tuple[int, int] | None = None, transposed: bool = False
    ) -> Weight:
        """Returns a matrix as it is stored, quantized or not.

        With `expert`, which is an index and a count, the tensor is a stack of so many matrices. With `transposed`, a
        stack of floats in safetensors has its inputs before its outputs, unless its shape shows otherwise.
        """

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        """Returns a tensor as floats, even if it is stored quantized."""


def open_checkpoint(path: Path, spec: ModelSpec) -> Checkpoint:
    """Returns the reader for a folder of safetensors or for a GGUF file."""
    return Gguf(path, spec) if is_gguf(path) else Safetensors(path)
