"""Chooses tokens from logits, by each request's own rules and random numbers."""

from typing import NamedTuple

import torch

from engine.kernels.interface import Backend, Draw
from engine.messages import Sampling
from engine.sequence import Sequence

_MASK = 2**64 - 1
_COLDEST, _HOTTEST = 1e-6, 1e6  # beyond these, a temperature overflows float32 and changes nothing


class Turn(NamedTuple):
    """A sequence's turn to draw from one row of logits."""

    row: int
    sequence: Sequence
    fresh: list[int]  # tokens that follow the sequence's own and are not yet part of it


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

    def draw(self, logits: torch.Tensor, turns: list[Turn]) -> list[int]:
        """One token for each turn, or -1 where the logits allow none. The logits stay as they were."""
        rows = [turn.row for turn in turns]
        if any(_adjusts(turn.sequence.sampling) for turn in turns):
            logits, rows = logits[rows], list(range(len(turns)))
            for row, turn in zip(logits, turns, strict=True):
                _adjust(row, turn)
        draws = [self._how(row, turn) for row, turn in zip(rows, turns, strict=True)]
        return self._backend.sample(logits, self.vocabulary, draws)

    def _how(self, row: int, turn: Turn) -> Draw:
        sequence, sampling = turn.sequence, turn.sequence.sampling
        if sampling.temperature < _COLDEST or sampling.top_k == 1:
            return Draw(row, 0.0, 0, 1.0, 0.0, 0)
        key = random_key(sampling.seed, sequence.choice, len(sequence.tokens) + len(turn.fresh))
        top_k = sampling.top_k if sampling.top_k < self.vocabulary else 0
        return Draw(row, min(sampling.temperature, _HOTTEST), top_k, sampling.top_p, sampling.min_p, key)


def _adjusts(sampling: Sampling) -> bool:
    penalized = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalized or sampling.logit_bias)


def _adjust(logits: torch.Tensor, turn: Turn) -> None:
    """Repetition counts the prompt too; presence and frequency count the output alone."""
    sequence, sampling = turn.sequence, turn.sequence.sampling
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if sampling.repetition_penalty != 1:
        seen = torch.tensor(sequence.tokens + turn.fresh)
        values, penalty = logits[seen].double(), sampling.repetition_penalty
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty).float()
    if sampling.presence_penalty or sampling.frequency_penalty:
        output = torch.tensor(sequence.tokens[sequence.prompt_length :] + turn.fresh, dtype=torch.int64)
        seen, counts = output.unique(return_counts=True)
        logits[seen] -= counts * sampling.frequency_penalty + sampling.presence_penalty
