"""Chooses tokens from logits, by each request's own rules and random numbers."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kernels.interface import Backend, Draw
from engine.sequence import Sequence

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
    mask: NDArray[np.uint8] | None = None  # a bit for each token that a grammar allows

    @property
    def too_early(self) -> bool:
        """Whether stop tokens have to be kept out. A mask has seen to that already."""
        return self.mask is None and self.sequence.generated + len(self.fresh) < self.sequence.sampling.min_tokens

    @property
    def adjusts(self) -> bool:
        sampling = self.sequence.sampling
        penalized = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        return bool(self.mask is not None or penalized or sampling.logit_bias or self.too_early)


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
                self._fill(self._scratch[row], logits.numpy(), turns[place])
                draws[place] = self._how(row, turns[place])
            tokens |= self._sample(torch.from_numpy(self._scratch), draws)
        return [tokens[place] for place in range(len(turns))]

    def _sample(self, logits: torch.Tensor, draws: dict[int, Draw]) -> dict[int, int]:
        tokens = self._backend.sample(logits, self.vocabulary, list(draws.values())) if draws else []
        return dict(zip(draws, tokens, strict=True))

    def _fill(self, scratch: NDArray[np.float32], logits: NDArray[np.float32], turn: Turn) -> None:
        """Works on a copy of the row, since logprobs and a prompt's other choices read the original."""
        row, original = scratch[: self.vocabulary], logits[turn.row, : self.vocabulary]
        if turn.mask is None:
            row[:] = original
        else:
            _CEILINGS.take(turn.mask[: len(scratch) // 8], axis=0, out=scratch.reshape(-1, 8), mode="clip")
            np.minimum(row, original, out=row)
        _adjust(row, turn)

    def _how(self, row: int, turn: Turn) -> Draw:
        sequence, sampling = turn.sequence, turn.sequence.sampling
        if sampling.temperature < _COLDEST or sampling.top_k == 1:
            return Draw(row, 0.0, 0, 1.0, 0.0, 0)
        key = random_key(sampling.seed, sequence.choice, len(sequence.tokens) + len(turn.fresh))
        top_k = sampling.top_k if sampling.top_k < self.vocabulary else 0
        return Draw(row, min(sampling.temperature, _HOTTEST), top_k, sampling.top_p, sampling.min_p, key)


def _adjust(logits: NDArray[np.float32], turn: Turn) -> None:
    """Repetition counts the prompt too; presence and frequency count the output alone. What is masked stays so."""
    sequence, sampling = turn.sequence, turn.sequence.sampling

    def drawable(tokens: Iterable[int]) -> NDArray[np.int64]:
        ids = np.fromiter(tokens, np.int64)
        return ids[ids < len(logits)]

    if sampling.logit_bias:
        biased = drawable(sampling.logit_bias)
        logits[biased] += np.array([sampling.logit_bias[token] for token in biased.tolist()], np.float32)
    if sampling.repetition_penalty != 1:
        seen = drawable(sequence.tokens + turn.fresh)
        values, penalty = logits[seen].astype(np.float64), sampling.repetition_penalty
        with np.errstate(over="ignore"):
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        seen, counts = np.unique(drawable(sequence.tokens[sequence.prompt_length :] + turn.fresh), return_counts=True)
        logits[seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    if turn.too_early:
        logits[drawable(sampling.stop_token_ids)] = -np.inf
