"""Decides how many tokens the model's MTP head is to guess, among which, and when n-grams are the better guess."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from engine.models.layers.experts import Experts
from engine.models.layers.kind import Matrix
from engine.models.spec import Layer, ModelSpec
from engine.scheduling.sequence import Sequence
from engine.speculation.ngram import NgramDrafter
from engine.speculation.pace import Acceptance, break_even

_PRIOR = 0.7
# Slow, since a trained head's rate is steady. One that is always wrong is then tried in about one step of nine.
_DECAY = 0.98
_PART_TOKENS = 32768  # the head chooses among a multiple of this many leading tokens, or among all
_RECENT_TOKENS, _REVIEW_TOKENS = 128, 16


class HeadCosts(NamedTuple):
    """Each as a share of a step of one row, by the weights that it reads."""

    block: float
    vocabulary: float  # the part of the output matrix that can be drawn from
    experts: float  # that one more row chooses for itself

    @classmethod
    def of(cls, spec: ModelSpec, tokens: int) -> Self:
        assert spec.draft_head
        if spec.generic:  # whose layers do not list their tensors, and whose output matrix is multiplied whole
            return cls(2 / len(spec.layers), 0.0, 0.0)
        hidden = spec.hidden_size
        shared, routed = map(sum, zip(*(_weights_read(layer, hidden) for layer in spec.layers), strict=True))
        step = shared + routed + spec.vocab_size * hidden
        return cls(sum(_weights_read(spec.draft_head, hidden)) / step, tokens * hidden / step, routed / step)


def _weights_read(layer: Layer, hidden: int) -> tuple[int, int]:
    """For one row: those that all rows share, and those of its experts."""
    chosen = layer.mlp.routing.chosen if isinstance(layer.mlp, Experts) else 0
    sizes = [(t, sum(t.rows.values()) * t.columns) for t in layer.tensors(hidden).values() if isinstance(t, Matrix)]
    routed = sum(size for t, size in sizes if t.experts and t.use != "heads")
    return sum(size * (t.experts or 1) for t, size in sizes if not t.experts or t.use == "heads"), chosen * routed


def leading_tokens(recent: list[int], vocabulary: int, cost: float) -> int:
    """The part of the vocabulary that is worth drafting from, where all of it costs this share of a step.

    A tokenizer's ids are roughly in order of frequency. A token left out spoils its draft and those after it, which
    loses about half of what a step gains.
    """
    parts = np.array([*range(_PART_TOKENS, vocabulary, _PART_TOKENS), vocabulary])[::-1]
    covered = np.searchsorted(np.sort(recent), parts) / len(recent)
    return int(parts[(covered / 2 - cost * parts / vocabulary).argmax()])


@dataclass(slots=True)
class _Record:
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_PRIOR, _DECAY))
    tokens: int = 0  # that the head chooses among
    review_at: int = 0  # the sequence's length


class HeadDrafter:
    def __init__(self, costs: HeadCosts, vocabulary: int, most: int, pinned: bool, ngrams: bool) -> None:
        self._costs, self._vocabulary, self._most, self._pinned = costs, vocabulary, most, pinned
        self._ngrams = NgramDrafter(most, pinned) if ngrams else None
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    @property
    def uses_ngrams(self) -> bool:
        return self._ngrams is not None

    def propose(self, sequence: Sequence, room: int, sequences: int) -> list[int]:
        """The head's drafts only hold the places."""
        record, costs = self._record(sequence), self._costs
        row = break_even(sequences)
        row += (1 - row) * costs.experts
        own = row + costs.block + costs.vocabulary * record.tokens / self._vocabulary
        chances = [record.acceptance.rate**length for length in range(1, min(room, self._most) + 1)]
        speed, length = self._fastest(chances, own)
        if self._ngrams:
            drafts, chances = self._ngrams.guess(sequence, room, sequences)
            if (found := self._fastest(chances, row))[0] > speed:
                sequence.head_tokens = 0
                return drafts[: found[1]]
        sequence.head_tokens = record.tokens
        return [0] * length

    def _record(self, sequence: Sequence) -> _Record:
        if (record := self._records.get(sequence)) is None:
            record = self._records[sequence] = _Record()
        record.acceptance.update(*(sequence.last_guesses if sequence.head_tokens else (0, 0)))
        sequence.last_guesses = 0, 0
        if len(sequence.tokens) >= record.review_at:
            record.tokens = leading_tokens(sequence.tokens[-_RECENT_TOKENS:], self._vocabulary, self._costs.vocabulary)
            record.review_at = len(sequence.tokens) + _REVIEW_TOKENS
        return record

    def _fastest(self, chances: list[float], cost: float) -> tuple[float, int]:
        """The most tokens to expect in the time of a plain step, and the number of drafts that gives them."""
        cost = 0.0 if self._pinned else cost
        return max((tokens / (1 + n * cost), n) for n, tokens in enumerate(accumulate(chances, initial=1.0)))
