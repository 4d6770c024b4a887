"""A pattern is the text around a model's own words, with one character standing in for each part that varies.

Patterns are compared, read and enforced atom by atom, so that no tag or word is ever taken apart.
"""

import re
from functools import cache
from itertools import takewhile

# Unicode noncharacters, which no template spells.
NAME = "\ufde0"  # the tool's
KEY = "\ufde1"  # an argument's
ID = "\ufde2"  # the model's id for a call, which clients never see
INDEX = "\ufde3"  # a call's number
ANY = "\ufde4"  # whatever comes before the next atom: read and dropped, but never offered by a grammar
SLOTS = NAME + KEY + ID + INDEX

TAG = re.compile(rf"<[^<>\s{SLOTS}{ANY}]+>|\[/?[A-Z_]+\]")
_WORD = r"\w.:/\-"
_ATOM = re.compile(rf'{TAG.pattern}|"[\w{SLOTS}]+"|[{_WORD}]*[{SLOTS}][{_WORD}{SLOTS}]*|\w+|\s+|.')


@cache
def atoms(pattern: str) -> tuple[str, ...]:
    """Tags, quoted words, words with their slots, runs of white space, and single signs."""
    return tuple(_ATOM.findall(pattern))


def has_slot(pattern: str) -> bool:
    return any(slot in pattern for slot in SLOTS)


def before_slots(pattern: str) -> str:
    return "".join(takewhile(lambda atom: not has_slot(atom), atoms(pattern)))


def common_start(one: str, other: str) -> str:
    return "".join(_shared(atoms(one), atoms(other)))


def common_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(atoms(one)[::-1], atoms(other)[::-1])))


def fill(pattern: str, values: dict[str, str]) -> str:
    return pattern.translate(str.maketrans(values))


def _shared(one: tuple[str, ...], other: tuple[str, ...]) -> list[str]:
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
