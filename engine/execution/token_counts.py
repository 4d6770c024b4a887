"""What penalties need of a sequence's tokens, kept from step to step so that none rescans the context."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.sampling import Sampling

_END = np.iinfo(np.int64).max


class TokenCounts(NamedTuple):
    """Never changed in place, so a prompt's choices and a step's drafts can all start from one."""

    tokens: NDArray[np.int64]  # each once, ascending, and then one that no vocabulary has
    counts: NDArray[np.int64]  # in the output alone

    @classmethod
    def of(cls, prompt: list[int], sampling: Sampling) -> "TokenCounts | None":
        """None without any penalty. Repetition counts the prompt too; presence and frequency count the output alone."""
        repetition = sampling.repetition_penalty != 1
        if not (repetition or sampling.presence_penalty or sampling.frequency_penalty):
            return None
        tokens = np.unique([*prompt, _END] if repetition else [_END])
        return cls(tokens, np.zeros_like(tokens))

    def after(self, output: list[int]) -> "TokenCounts":
        if not output:
            return self
        said, times = np.unique(output, return_counts=True)
        places = self.tokens.searchsorted(said)
        new = self.tokens[places] != said
        tokens, counts = np.insert(self.tokens, places[new], said[new]), np.insert(self.counts, places[new], 0)
        counts[tokens.searchsorted(said)] += times
        return TokenCounts(tokens, counts)
