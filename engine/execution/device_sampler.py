"""The sampler for logits that lie on a GPU. Only the chosen tokens leave it."""

import torch

from engine.execution.sampler import Sampler, Turn
from engine.kernels.cuda.adjust import adjusted
from engine.kernels.cuda.sample import sample
from engine.kernels.cuda.transfer import download

_ROWS = 64  # at a time, which bounds the copies of logits however many choices draw


class DeviceSampler(Sampler):
    def draw(self, logits: torch.Tensor, turns: list[Turn]) -> list[int]:
        return download([self.launch(logits, turns)])[0] if turns else []

    def launch(self, logits: torch.Tensor, turns: list[Turn]) -> torch.Tensor:
        """`draw`, without waiting for the device."""
        pieces = [self._launch(logits, turns[first : first + _ROWS]) for first in range(0, len(turns), _ROWS)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _launch(self, logits: torch.Tensor, turns: list[Turn]) -> torch.Tensor:
        if not any(turn.adjusts for turn in turns):
            return sample(logits, self.vocabulary, [self._how(turn.row, turn) for turn in turns])
        copies = adjusted(logits, self.vocabulary, [self._adjustment(turn) for turn in turns])
        return sample(copies, self.vocabulary, [self._how(row, turn) for row, turn in enumerate(turns)])
