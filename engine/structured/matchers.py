"""Compiles grammars. The front end checks them with the same code that the worker then uses. Needs no torch."""

import functools
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine.messages import Vocabulary

STACK_BYTES = 8 << 20  # for a thread that compiles
_CACHED_GRAMMARS = 16
_ERROR_CHARACTERS = 500


class GrammarError(Exception):
    """Fails one request. The message is for its client."""


def describe_error(matcher: LLMatcher) -> str:
    error = matcher.get_error().replace("<non-verbose/>", "").replace("NoExtensionBias", "it leads on to no text")
    return " ".join(error.split())[:_ERROR_CHARACTERS]


class Matchers:
    """Safe to use from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer: LLTokenizer | None = None
        self._building = threading.Lock()
        self._copying = threading.Lock()
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    @property
    def tokenizer(self) -> LLTokenizer:
        with self._building:
            if self._tokenizer is None:
                try:
                    self._tokenizer = LLTokenizer(self._vocabulary.tokenizer_json, eos_token=self._vocabulary.eos_id)
                except ValueError as error:
                    raise GrammarError(f"This model's tokenizer cannot be used with a grammar: {error}") from error
            return self._tokenizer

    def start(self, grammar: str) -> LLMatcher:
        """A matcher of the caller's own, at the start of the grammar."""
        compiled = self._compiled(grammar)
        with self._copying:
            return compiled.deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        # Verbose errors would quote the grammar and the output.
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some faults only show here
        if matcher.is_error():
            raise GrammarError(f"The grammar cannot be compiled: {describe_error(matcher)}")
        return matcher
