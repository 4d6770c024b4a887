"""Ends a choice's thinking once its budget is spent, by forcing the tokens that close it."""

import codecs

from llguidance import LLTokenizer

from engine.sampling import ThinkingBudget


class ThinkingLimit:
    def __init__(self, budget: ThinkingBudget, tokenizer: LLTokenizer) -> None:
        self._budget, self._tokenizer = budget, tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._thinking, self._over = budget.opened, False
        self._text = ""  # enough to find the next tag in
        self._spent = self._closed = 0  # tokens of thinking, and of the closing

    @property
    def forced(self) -> int | None:
        """The token that has to come next. A character that has been begun is finished first."""
        due = self._thinking and self._spent >= self._budget.tokens and not self._decoder.getstate()[0]
        return self._budget.closing[self._closed] if due else None

    def advance(self, token: int) -> None:
        if self._over:
            return
        budget, forced = self._budget, token == self.forced
        self._closed = self._closed + 1 if forced else 0
        self._text += self._decoder.decode(self._tokenizer.decode_bytes([token]))
        if self._thinking:
            self._spent += 1
            if budget.closer in self._text or self._closed == len(budget.closing):
                self._thinking, self._over, self._text, self._closed = False, not budget.anywhere, "", 0
            self._text = self._text[-len(budget.closer) :]
        elif budget.opener in self._text if budget.anywhere else self._text.lstrip().startswith(budget.opener):
            self._thinking, self._text = True, ""
        elif budget.anywhere:
            self._text = self._text[-len(budget.opener) :]
        else:
            self._over = not budget.opener.startswith(self._text.lstrip())
