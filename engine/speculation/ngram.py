"""Drafts by finding the sequence's last few tokens earlier in its own text."""

from weakref import WeakKeyDictionary

from engine.scheduling.sequence import Sequence
from engine.speculation.pace import Acceptance, break_even

_LONG_MATCH = 8
_PRIORS = (0.15, 0.3, 0.5, 0.8)  # for matches of 1, 2 to 3, 4 to 7, and more tokens
_REACH = 32768  # tokens that a search looks back over


class _Lookup:
    """Follows the best earlier match of one sequence's ending.

    Every new token shows whether the match would have guessed it, so acceptance is known without sending drafts.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(chr, tokens))  # one character for each token, for the speed of str.rfind
        self._rates = [Acceptance(prior) for prior in _PRIORS]
        # The `_match` tokens before `_source` equal the text's last ones.
        self._source = 0
        self._match = 0
        self._search()

    def catch_up(self, tokens: list[int], known: int) -> None:
        """Takes in what is new of the first `known` tokens, and notes which of them the match would have guessed."""
        for character in map(chr, tokens[len(self._text) : known]):
            right = self._match > 0 and self._text[self._source] == character
            if self._match:
                self._acceptance(self._match).update(right=1 if right else 0, tried=1)
            if right:
                self._source += 1
                self._match += 1
            else:
                self._source = self._match = 0
            self._text += character
            self._search()

    def draft(self, most: int, least_chance: float) -> tuple[list[int], list[float]]:
        """The tokens that follow the match while they are likely enough, and the chance of each."""
        drafts: list[int] = []
        chances: list[float] = []
        chance = 1.0
        period = len(self._text) - self._source  # a draft that reaches the text's end goes on with itself
        while self._match and len(drafts) < most:
            chance *= self._acceptance(self._match + len(drafts)).rate
            if chance < least_chance:
                break
            drafts.append(ord(self._text[self._source + len(drafts) % period]))
            chances.append(chance)
        return drafts, chances

    def _search(self) -> None:
        """Moves to the latest of the longest matches, unless the present one is long already."""
        text = self._text
        end = len(text) - 1
        while self._match < _LONG_MATCH:
            found = text.rfind(text[-self._match - 1 :], max(0, len(text) - _REACH), end)
            if found < 0:
                return
            self._match += 1
            self._source = end = found + self._match

    def _acceptance(self, match: int) -> Acceptance:
        """The acceptance of guesses from matches of about this length."""
        return self._rates[min(match, _LONG_MATCH).bit_length() - 1]


class NgramDrafter:
    """Proposes what followed the last time that a sequence's text ended as it does now."""

    def __init__(self, most: int, pinned: bool) -> None:
        self._most = most
        self._pinned = pinned
        self._lookups: WeakKeyDictionary[Sequence, _Lookup] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, room: int, sequences: int) -> list[int]:
        drafts, _ = self.guess(sequence, room, sequences)
        return drafts

    def guess(self, sequence: Sequence, room: int, sequences: int) -> tuple[list[int], list[float]]:
        """The drafts, and the chance of each that it and all before it are accepted."""
        known = len(sequence.tokens) - (1 if sequence.awaits_token else 0)
        lookup = self._lookups.get(sequence)
        if lookup is None:
            lookup = self._lookups[sequence] = _Lookup(sequence.tokens[:known])
        lookup.catch_up(sequence.tokens, known)
        # The first guess is then at the awaited token, and the drafts are of use only if that one is right too.
        skipped = len(sequence.tokens) - known
        drafts, chances = lookup.draft(min(room, self._most) + skipped, 0.0 if self._pinned else break_even(sequences))
        return drafts[skipped:], chances[skipped:]
