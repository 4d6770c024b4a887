"""Lets a parser be written as if it had the whole text: each reading is a generator that yields to wait for more.

Only a failed attempt looks at text twice, beyond a marker's length, and no reading depends on where the text was split.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]  # takes each piece of text as it is read

SPACE = re.compile(r"\s*")
ANYTHING = re.compile(r".*", re.DOTALL)
_WORD = re.compile(r"[\w.:/-]*")
_UNQUOTED = re.compile(r"""[^"'()\[\]{},<]*""")
_QUOTED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}


def discard(text: str) -> None:
    """An `Emit` for text that nobody needs."""


class Scanner:
    """The text of a reply that has come and is not yet read, and the ways to read it."""

    def __init__(self) -> None:
        self.ended = False  # no more text will come, so no reading waits
        self._tape: list[str] | None = None  # all that the innermost attempt has read
        self._text = ""
        self._at = 0

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self) -> None:
        self.ended = True

    def attempt(self, reading: Reading[T], only_look: bool = False) -> Reading[T]:
        """Runs a reading, and takes back what it read if it gives None or False, or with `only_look` in any case."""
        outer = self._tape
        tape: list[str] = []
        self._tape = tape
        result = yield from reading
        self._tape = outer
        if only_look or result is None or result is False:
            if tape:
                self._text = "".join(tape) + self._text[self._at :]
                self._at = 0
        elif outer is not None:
            outer += tape
        return result

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, literal: str) -> Reading[bool]:
        """Reads the literal if it comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        self._read_to(self._at + len(literal))
        return True

    def accept(self, literal: str) -> Reading[bool]:
        """Skips white space, and reads the literal if it comes next."""
        yield from self.span(SPACE)
        return (yield from self.take(literal))

    def span(self, run: re.Pattern[str], emit: Emit = discard) -> Reading[None]:
        """Reads a run, which may be empty, of one class of characters."""
        while True:
            match = run.match(self._text, self._at)
            if match and match[0]:
                emit(self._read_to(match.end()))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def word(self) -> Reading[str]:
        """Skips white space, and reads a word, which may be empty."""
        pieces: list[str] = []
        yield from self.span(SPACE)
        yield from self.span(_WORD, pieces.append)
        return "".join(pieces)

    def until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Reads up to the first marker, which it gives but does not read. Gives none if the text ends first."""
        search = _marker_or_its_start(markers).search
        while True:
            match = search(self._text, self._at)
            found = match[0] if match and match[0] in markers else ""
            end = match.start() if match and (found or not self.ended) else len(self._text)
            if end > self._at:
                emit(self._read_to(end))
            if found or self.ended:
                return found
            yield

    def value(self, emit: Emit, quotes: str = '"') -> Reading[bool]:
        """Reads a JSON or Python value by its brackets and quotes. False if a tag or the end cuts it short."""
        depth = 0
        yield from self.span(SPACE)
        while True:
            yield from self.span(_UNQUOTED, emit)
            char = yield from self.peek()
            if char in ("", "<"):
                return False
            if not depth and char in ",)]}":
                return True
            emit(self._read_to(self._at + 1))
            if char in quotes and not (yield from self._rest_of_string(char, emit)):
                return False
            if char in "([{":
                depth += 1
            elif char in ")]}":
                depth -= 1
            if not depth:
                return True

    def whole_value(self, quotes: str = '"') -> Reading[str | None]:
        """As `value`, but gives the value's text, or None if it is cut short."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.value(pieces.append, quotes)) else None

    def _rest_of_string(self, quote: str, emit: Emit) -> Reading[bool]:
        """Reads a string through its closing quote. False if the text ends first."""
        while True:
            yield from self.span(_QUOTED[quote], emit)
            char = yield from self.peek()
            if not char:
                return False
            emit(self._read_to(self._at + 1))
            if char == quote:
                return True
            if (yield from self.peek()):  # what the backslash escapes
                emit(self._read_to(self._at + 1))

    def _read_to(self, end: int) -> str:
        piece = self._text[self._at : end]
        self._at = end
        if self._tape is not None:
            self._tape.append(piece)
        return piece


@cache
def _marker_or_its_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches any of the markers, or the start of one at the very end of the text."""
    starts = [re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile("|".join([*map(re.escape, markers), *starts]) or "(?!)")
