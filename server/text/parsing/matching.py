"""Reads a pattern from a reply. White space before any of its atoms is passed over, and none is required."""

import re
from collections.abc import Iterable
from functools import cache

from server.text.formats.pattern import ANY, ID, INDEX, KEY, NAME, atoms, has_slot
from server.text.parsing.scanner import Reading, Scanner

_SLOT_RULES = {NAME: "(.+)", KEY: "(.+)", ID: ".+", INDEX: r"\d+"}


def match(scanner: Scanner, pattern: str) -> Reading[str | None]:
    """The name or key in the pattern, which is empty if it has none. None at a mismatch, having read up to it."""
    found, skips = "", False
    for step in _steps(pattern):
        if isinstance(step, re.Pattern):
            if not (word := step.fullmatch((yield from scanner.word()))):
                return None
            found = word[1] if step.groups else found
        elif step != ANY:
            if skips:
                yield from scanner.until((step,), len)
            if not (yield from scanner.accept(step)):
                return None
        skips = step == ANY
    return found


def match_any(scanner: Scanner, patterns: Iterable[str]) -> Reading[str | None]:
    """As `match`, for the first pattern that fits. Reads nothing if none does."""
    for pattern in patterns:
        if (found := (yield from scanner.attempt(match(scanner, pattern)))) is not None:
            return found
    return None


def skip_any(scanner: Scanner, patterns: Iterable[str]) -> Reading[bool]:
    """Whether one of the patterns that are not empty came next."""
    return (yield from match_any(scanner, filter(str.strip, patterns))) is not None


@cache
def _steps(pattern: str) -> tuple[str | re.Pattern[str], ...]:
    steps: list[str | re.Pattern[str]] = []
    for atom in atoms(pattern):
        if has_slot(atom):
            quotes = ['"'] * atom.startswith('"')
            word = "".join(_SLOT_RULES.get(char) or re.escape(char) for char in atom.strip('"'))
            steps += [*quotes, re.compile(word), *quotes]
        elif atom.strip():
            steps.append(atom)
    return tuple(steps)
