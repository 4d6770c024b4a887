"""What the loader needs of a container of weights."""

from typing import Protocol

import torch

from engine.kernels.weight import Weight


class Checkpoint(Protocol):
    """Reading a tensor that is absent, or has another shape, raises StartupError."""

    def find(self, ending: str) -> str | None:
        """The name that ends so, whatever the text model's prefix is. Other towers' tensors are passed over."""

    def matrix(self, name: str, rows: int, columns: int) -> Weight:
        """As it is stored, quantized or not."""

    def floats(self, name: str, *shape: int) -> torch.Tensor: ...
