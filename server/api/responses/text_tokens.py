"""Finds the tokens that a reply's text came from, among those of its thinking, its calls and their tags."""

from collections import deque

from engine.sampling import Logprob
from server.text.choice_text import Detokenizer
from server.text.delta import Delta
from server.text.tokenizer import Tokenizer

Scored = list[tuple[int, Logprob]]


class TextTokens:
    """A parser gives text no sooner than its tokens come, and in their order, but leaves tags and some spaces out."""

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
        """Those of this text, which comes next. The tokens before them are dropped."""
        found, at = Scored(), 0
        while at < len(text) and self._waiting:
            piece, scored = self._waiting.popleft()
            ahead = text[at : at + len(piece)]
            # The text may start within a token, as after a tag's last sign or a space, and may end within one.
            starts = range(len(piece) if not at else 1)
            start = next((each for each in starts if _agree(piece[each:], ahead, at + len(ahead) == len(text))), None)
            if start is not None:
                found += scored
                at += len(piece) - start
                if at > len(text):
                    self._waiting.appendleft((piece[len(text) - at :], []))
        return found


def _agree(piece: str, ahead: str, is_last: bool) -> bool:
    return ahead.startswith(piece) or (is_last and piece.startswith(ahead))
