"""The tokens that a request rules out, always or after certain others."""

from collections import defaultdict

import numpy as np

from engine.sampling import Sampling
from engine.token_lists import Mask


class Bans:
    """Keeps no state, so all of a request's choices share one."""

    def __init__(self, sampling: Sampling, vocabulary: int) -> None:
        self._allowed, self._vocabulary = sampling.allowed_token_ids, vocabulary
        endings = defaultdict(list)
        for word in sampling.bad_words:
            if word[-1] < vocabulary:
                endings[word[:-1]].append(word[-1])
        self._endings = {start: np.array(tokens) for start, tokens in endings.items()}
        self._lengths = {len(start) for start in endings}

    def __bool__(self) -> bool:
        return bool(self._allowed or self._endings)

    def apply(self, bits: Mask, output: list[int]) -> None:
        if self._allowed:
            bits &= self._allowed.mask(self._vocabulary, len(bits))
        for length in self._lengths:
            if (tokens := self._endings.get(tuple(output[-length:] if length else ()))) is not None:
                np.bitwise_and.at(bits, tokens >> 3, ~(1 << (tokens & 7)).astype(np.uint8))
