"""All that narrows one choice's next token: its grammar, its bans and its budget for thinking."""

import codecs
from collections import defaultdict

import numpy as np
from llguidance import LLTokenizer

from engine.sampling import Sampling, ThinkingBudget
from engine.structured.grammar_mask import GrammarMask
from engine.structured.matchers import GrammarError, Matchers
from engine.token_lists import Mask


class Bans:
    """The tokens that a request rules out, always or after certain others.

    It keeps no state, so all of a request's choices share one.
    """

    def __init__(self, sampling: Sampling, vocabulary: int) -> None:
        self._allowed = sampling.allowed_token_ids
        self._vocabulary = vocabulary
        endings = defaultdict(list)  # the tokens that would complete a bad word, by the tokens before them
        for word in sampling.bad_words:
            if word[-1] < vocabulary:
                endings[word[:-1]].append(word[-1])
        self._endings = {start: np.array(tokens) for start, tokens in endings.items()}
        self._lengths = {len(start) for start in endings}

    def __bool__(self) -> bool:
        return bool(self._allowed or self._endings)

    def apply(self, bits: Mask, output: list[int]) -> None:
        """Clears the bits of the tokens that may not follow `output`."""
        if self._allowed:
            bits &= self._allowed.mask(self._vocabulary, len(bits))
        for length in self._lengths:
            latest = tuple(output[-length:]) if length else ()
            tokens = self._endings.get(latest)
            if tokens is not None:
                np.bitwise_and.at(bits, tokens >> 3, ~(1 << (tokens & 7)).astype(np.uint8))


class ThinkingLimit:
    """Ends a choice's thinking once its budget is spent, by forcing the tokens that close it."""

    def __init__(self, budget: ThinkingBudget, tokenizer: LLTokenizer) -> None:
        self._budget = budget
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking = budget.opened
        self._over = False  # no thinking can come any more
        self._text = ""  # enough to find the next tag in
        self._spent = 0  # tokens of thinking
        self._closed = 0  # tokens of the closing

    @property
    def forced(self) -> int | None:
        """The token that has to come next, if any. A character that has been begun is finished first."""
        if not self._thinking or self._spent < self._budget.tokens:
            return None
        undecoded_bytes, _ = self._decoder.getstate()
        return None if undecoded_bytes else self._budget.closing[self._closed]

    def advance(self, token: int) -> None:
        """Takes in the choice's next token."""
        if self._over:
            return
        self._closed = self._closed + 1 if token == self.forced else 0
        self._text += self._decoder.decode(self._tokenizer.decode_bytes([token]))
        if self._thinking:
            self._spent += 1
            self._look_for_closer()
        else:
            self._look_for_opener()

    def _look_for_closer(self) -> None:
        budget = self._budget
        if budget.closer in self._text or self._closed == len(budget.closing):
            self._thinking = False
            self._over = not budget.anywhere
            self._text = ""
            self._closed = 0
        else:
            self._text = self._text[-len(budget.closer) :]

    def _look_for_opener(self) -> None:
        opener = self._budget.opener
        anywhere = self._budget.anywhere
        opens = (opener in self._text) if anywhere else self._text.lstrip().startswith(opener)
        if opens:
            self._thinking = True
            self._text = ""
        elif anywhere:
            self._text = self._text[-len(opener) :]
        else:
            self._over = not opener.startswith(self._text.lstrip())


class Constraint:
    """Gives the mask of the tokens that one choice may draw next.

    It advances only by tokens that are final, so neither drafts nor preemption ever roll it back.
    """

    def __init__(self, matchers: Matchers, bans: Bans, sampling: Sampling, vocabulary: int) -> None:
        grammar = sampling.grammar
        budget = sampling.thinking_budget
        self._grammar = None if grammar is None else GrammarMask(matchers, grammar, sampling, vocabulary)
        self._thinking = None if budget is None else ThinkingLimit(budget, matchers.tokenizer)
        self._bans = bans
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._output: list[int] = []

    def mask(self, generated: int) -> Mask | None:
        """A bit for each token that may come next, the lowest bit first. None where nothing is in the way just now."""
        forced = self._thinking.forced if self._thinking else None
        if not (self._grammar or self._bans or forced is not None):
            return None
        bits = self._grammar.mask(generated) if self._grammar else self._without_grammar(generated)
        # A grammar refuses a forced token only where the model has begun the closer by itself, and must finish it.
        if forced is not None and bits[forced >> 3] >> (forced & 7) & 1:
            bits[:] = 0
            bits[forced >> 3] = 1 << (forced & 7)
        elif self._bans:
            self._bans.apply(bits, self._output)
            if not bits.any():
                raise GrammarError("With 'allowed_token_ids' and 'bad_words' applied, no token may come next.")
        return bits

    def advance(self, token: int) -> bool:
        """Takes in the next token. True if the output is now valid, and a grammar lets nothing follow."""
        self._output.append(token)
        if self._thinking:
            self._thinking.advance(token)
        return self._grammar.advance(token) if self._grammar else False

    def _without_grammar(self, generated: int) -> Mask:
        """The mask of every token, less the stop tokens while `min_tokens` has not been reached."""
        bits = np.packbits(np.ones(self._vocabulary, np.bool_), bitorder="little")
        if generated < self._sampling.min_tokens:
            bits &= ~self._sampling.stop_token_ids.mask(self._vocabulary, len(bits))
        return bits
