"""Finds the tokens that a reply's text came from, among those of its thinking, its calls and their tags."""

from collections import deque

from engine.sampling import Logprob
from server.text.choice_text import Detokenizer
from server.text.delta import Delta
from server.text.tokenizer import Tokenizer

Scored = list[tuple[int, Logprob]]


class TextTokens:
    """Matches a reply's text with the tokens that made it, for their logprobs.

    A parser gives text no sooner than its tokens come, and in their order, but leaves tags and some spaces out.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._detokenizer = Detokenizer(tokenizer, skip_special=False, starts_text=False)
        self._waiting: deque[tuple[str, Scored]] = deque()  # each piece of text, with the tokens that made it
        self._partial: Scored = []  # of a character that is not whole yet

    def add(self, delta: Delta) -> None:
        for token, logprob in zip(delta.tokens, delta.logprobs, strict=True):
            self._partial.append((token, logprob))
            if piece := self._detokenizer.push(token):
                self._waiting.append((piece, self._partial))
                self._partial = []

    def take(self, text: str) -> Scored:
        """Returns the tokens of this text, which comes next. The tokens before them are dropped."""
        found: Scored = []
        matched = 0  # characters of the text
        while matched < len(text) and self._waiting:
            piece, scored = self._waiting.popleft()
            start = _start_in(piece, text, matched)
            if start is None:
                continue
            found += scored
            matched += len(piece) - start
            if matched > len(text):  # the rest of the piece belongs to the next text
                self._waiting.appendleft((piece[len(text) - matched :], []))
        return found


def _start_in(piece: str, text: str, matched: int) -> int | None:
    """Where in a token's piece the text goes on after `matched` characters, or None if the piece is no part of it.

    The text may start within a token, as after a tag's last sign or a space, and may end within one.
    """
    ahead = text[matched : matched + len(piece)]
    reaches_end = matched + len(ahead) == len(text)
    starts = range(len(piece)) if matched == 0 else range(1)
    for start in starts:
        rest = piece[start:]
        if ahead.startswith(rest) or (reaches_end and rest.startswith(ahead)):
            return start
    return None
