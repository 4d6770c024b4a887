"""What the runner needs of a model."""

from typing import Protocol, runtime_checkable

import torch

from engine.kernels.batch import Batch
from engine.models.draft_head_rows import HiddenRows


class Model(Protocol):
    def forward(self, batch: Batch, rows: list[int]) -> torch.Tensor:
        """Computes the batch into the cache, and returns the last hidden state of the given rows, which ascend."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Apart from `forward`, so that a long prompt's logits can be computed a few rows at a time."""


class Head(Protocol):
    """A model's MTP head, whose cache the model's own `forward` fills."""

    rows: HiddenRows

    def forward(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        """From each token and the hidden row before it to a row that stands in for the model's own."""

    def logits(self, hidden: torch.Tensor, tokens: int) -> torch.Tensor:
        """Of at least the first `tokens` of the vocabulary."""


@runtime_checkable
class WithHead(Protocol):
    @property
    def draft_head(self) -> Head | None: ...
