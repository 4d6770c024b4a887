"""What the runner needs of a model."""

from typing import Protocol

import torch

from engine.kernels.batch import Batch


class Model(Protocol):
    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        """Computes the batch into the cache, and returns the last hidden state of the given rows, which ascend."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Apart from `forward`, so that a long prompt's logits can be computed a few rows at a time."""
