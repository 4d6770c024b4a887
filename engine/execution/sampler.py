"""Chooses tokens from logits, by each request's own rules and random numbers."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kernels.interface import Adjustment, Backend, Draw
from engine.scheduling.sequence import Sequence
from engine.token_lists import Mask

_MASK = 2**64 - 1
_COLDEST, _HOTTEST = 1e-6, 1e6  # beyond these, a temperature overflows float32 and changes nothing
_SCRATCH_ROWS = 16
# For each byte of a mask, the most that its eight tokens' logits may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


class Turn(NamedTuple):
    """A sequence's turn to draw from one row of logits."""

    row: int
    sequence: Sequence
    fresh: list[int]  # tokens that follow the sequence's own and are not yet part of it
    mask: Mask | None = None  # the tokens that a grammar allows

    @property
    def too_early(self) -> bool:
        """Whether stop tokens have to be kept out. A mask has seen to that already."""
        return self.mask is None and self.sequence.generated + len(self.fresh) < self.sequence.sampling.min_tokens

    @property
    def adjusts(self) -> bool:
        sequence = self.sequence
        return bool(self.mask is not None or sequence.counts or sequence.sampling.logit_bias or self.too_early)


def random_key(seed: int, choice: int, position: int) -> int:
    """Counter-based, so a draw does not depend on what else was drawn, or on how often it is repeated."""
    key = 0
    for word in (seed, choice, position):
        key = ((key ^ word) + 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return key


class Sampler:
    def __init__(self, backend: Backend, vocabulary: int) -> None:
        self._backend = backend
        self.vocabulary = vocabulary
        self._scratch = np.empty((_SCRATCH_ROWS, -(-vocabulary // 8) * 8), np.float32)

    def draw(self, logits: torch.Tensor, turns: list[Turn]) -> list[int]:
        """One token for each turn, or -1 where the logits allow none. The logits stay as they were."""
        plain: list[int] = []
        adjusted: list[int] = []
        for place, turn in enumerate(turns):
            (adjusted if turn.adjusts else plain).append(place)
        tokens = self._sample(logits, {place: self._how(turns[place].row, turns[place]) for place in plain})
        for first in range(0, len(adjusted), _SCRATCH_ROWS):
            draws = {}
            for row, place in enumerate(adjusted[first : first + _SCRATCH_ROWS]):
                _apply(self._adjustment(turns[place]), logits.numpy()[:, : self.vocabulary], self._scratch[row])
                draws[place] = self._how(row, turns[place])
            tokens |= self._sample(torch.from_numpy(self._scratch), draws)
        return [tokens[place] for place in range(len(turns))]

    def _sample(self, logits: torch.Tensor, draws: dict[int, Draw]) -> dict[int, int]:
        tokens = self._backend.sample(logits, self.vocabulary, list(draws.values())) if draws else []
        return dict(zip(draws, tokens, strict=True))

    def _adjustment(self, turn: Turn) -> Adjustment:
        """Repetition counts the prompt too; presence and frequency count the output alone."""
        sequence, sampling, mask = turn.sequence, turn.sequence.sampling, turn.mask
        if turn.too_early:
            mask = ~sampling.stop_token_ids.mask(self.vocabulary, -(-self.vocabulary // 8))
        if sequence.counts is None:
            return Adjustment(turn.row, mask, sampling.logit_bias)
        sequence.counts = sequence.counts.after(sequence.tokens[sequence.counts.length :])
        _, tokens, counts = sequence.counts.after(turn.fresh)
        counts = counts[: tokens.searchsorted(self.vocabulary)]
        less = np.where(counts, counts * sampling.frequency_penalty + sampling.presence_penalty, 0.0)
        return Adjustment(turn.row, mask, sampling.logit_bias, tokens[: len(counts)], sampling.repetition_penalty, less)

    def _how(self, row: int, turn: Turn) -> Draw:
        sequence, sampling = turn.sequence, turn.sequence.sampling
        if sampling.temperature < _COLDEST or sampling.top_k == 1:
            return Draw(row, 0.0, 0, 1.0, 0.0, 0)
        key = random_key(sampling.seed, sequence.choice, len(sequence.tokens) + len(turn.fresh))
        top_k = sampling.top_k if sampling.top_k < self.vocabulary else 0
        return Draw(row, min(sampling.temperature, _HOTTEST), top_k, sampling.top_p, sampling.min_p, key)


def _apply(adjustment: Adjustment, logits: NDArray[np.float32], scratch: NDArray[np.float32]) -> None:
    """Works on a copy of the row, since logprobs and a prompt's other choices read the original."""
    original = logits[adjustment.row]
    row = scratch[: len(original)]
    if adjustment.mask is None:
        row[:] = original
    else:
        _CEILINGS.take(adjustment.mask[: len(scratch) // 8], axis=0, out=scratch.reshape(-1, 8), mode="clip")
        np.minimum(row, original, out=row)
    if adjustment.bias:
        row += adjustment.bias.row(len(row))
    if len(tokens := adjustment.penalized):
        values, penalty = row[tokens].astype(np.float64), adjustment.repetition
        with np.errstate(over="ignore"):
            row[tokens] = np.where(values > 0, values / penalty, values * penalty).astype(np.float32) - adjustment.less
