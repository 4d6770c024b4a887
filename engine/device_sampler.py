"""The sampler for logits that lie on a GPU. Only the chosen tokens leave it."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kernels.cuda.adjust import Adjustment, adjusted
from engine.kernels.cuda.sample import sample
from engine.kernels.cuda.transfer import download
from engine.sampler import Sampler, Turn

_ROWS = 64  # at a time, which bounds the copies of logits however many choices draw
_NO_EDITS = np.empty((0, 4))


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
        adjustments = [Adjustment(turn.row, turn.mask, self._edits(turn)) for turn in turns]
        draws = [self._how(row, turn) for row, turn in enumerate(turns)]
        return sample(adjusted(logits, self.vocabulary, adjustments), self.vocabulary, draws)

    def _edits(self, turn: Turn) -> NDArray[np.float64]:
        """The host sampler's rules, as one edit for each token that any of them touches."""
        if not turn.adjusts:
            return _NO_EDITS
        sequence, sampling = turn.sequence, turn.sequence.sampling

        def drawable(tokens: Iterable[int]) -> NDArray[np.int64]:
            ids = np.fromiter(tokens, np.int64)
            return ids[ids < self.vocabulary]

        counted = sampling.presence_penalty or sampling.frequency_penalty
        output = sequence.tokens[sequence.prompt_length :] + turn.fresh if counted else []
        biased = drawable(sampling.logit_bias)
        repeated = drawable(sequence.tokens + turn.fresh if sampling.repetition_penalty != 1 else [])
        said, counts = np.unique(drawable(output), return_counts=True)
        banned = drawable(sampling.stop_token_ids if turn.too_early else [])

        tokens = np.unique(np.concatenate([biased, repeated, said, banned]))
        edits = np.zeros((len(tokens), 4))
        edits[:, 0], edits[:, 2] = tokens, 1
        edits[tokens.searchsorted(biased), 1] = [sampling.logit_bias[token] for token in biased.tolist()]
        edits[tokens.searchsorted(repeated), 2] = sampling.repetition_penalty
        edits[tokens.searchsorted(said), 3] = counts * sampling.frequency_penalty + sampling.presence_penalty
        edits[tokens.searchsorted(banned), 3] = np.inf
        return edits
