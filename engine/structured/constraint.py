"""All that narrows one choice's next token: its grammar, its bans and its budget for thinking."""

import numpy as np

from engine.sampling import Sampling
from engine.structured.bans import Bans
from engine.structured.grammar_mask import GrammarMask
from engine.structured.matchers import GrammarError, Matchers
from engine.structured.thinking_limit import ThinkingLimit
from engine.token_lists import Mask


class Constraint:
    """It advances only by tokens that are final, so neither drafts nor preemption ever roll it back."""

    def __init__(self, matchers: Matchers, bans: Bans, sampling: Sampling, vocabulary: int) -> None:
        grammar, budget = sampling.grammar, sampling.thinking_budget
        self._grammar = None if grammar is None else GrammarMask(matchers, grammar, sampling, vocabulary)
        self._thinking = budget and ThinkingLimit(budget, matchers.tokenizer)
        self._bans, self._sampling, self._vocabulary = bans, sampling, vocabulary
        self._output: list[int] = []

    def mask(self, generated: int) -> Mask | None:
        """A bit for each token that may come next, the lowest bit first. None where nothing is in the way just now."""
        forced = self._thinking.forced if self._thinking else None
        if not (self._grammar or self._bans or forced is not None):
            return None
        bits = self._grammar.mask(generated) if self._grammar else self._free(generated)
        # A grammar refuses it only where the model has begun the closer by itself, and so has to finish that.
        if forced is not None and bits[forced >> 3] >> (forced & 7) & 1:
            bits[:] = 0
            bits[forced >> 3] = 1 << (forced & 7)
        elif self._bans:
            self._bans.apply(bits, self._output)
            if not bits.any():
                raise GrammarError("With 'allowed_token_ids' and 'bad_words' applied, no token may come next.")
        return bits

    def advance(self, token: int) -> bool:
        """Whether the output is now valid, and a grammar lets nothing follow."""
        self._output.append(token)
        if self._thinking:
            self._thinking.advance(token)
        return self._grammar.advance(token) if self._grammar else False

    def _free(self, generated: int) -> Mask:
        bits = np.packbits(np.ones(self._vocabulary, np.bool_), bitorder="little")
        if generated < self._sampling.min_tokens:
            bits &= ~self._sampling.stop_token_ids.mask(self._vocabulary, len(bits))
        return bits
