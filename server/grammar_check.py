"""Refuses a broken or huge grammar before the worker sees it, and before the first byte of a reply."""

from engine.messages import Vocabulary
from engine.structured.matchers import GrammarError, Matchers
from server.errors import ApiError
from server.tokenizer import Tokenizer

_MAX_CHARACTERS = 1 << 20


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(tokenizer.backend.to_str(), tokenizer.eos_id)


class GrammarChecker:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._matchers = Matchers(lambda: vocabulary_of(tokenizer))

    def check(self, grammar: str, param: str | None = None) -> None:
        """Blocks while it compiles, so call it from a thread. `param` is the field to blame."""
        if len(grammar) > _MAX_CHARACTERS:
            message = f"The grammar or schema has {len(grammar)} characters, and may have at most {_MAX_CHARACTERS}."
            raise ApiError(400, message, param)
        try:
            self._matchers.start(grammar)
        except GrammarError as error:
            raise ApiError(400, str(error), param) from None
