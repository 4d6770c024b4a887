"""Turns a schema's regular expression into ones that a grammar can follow, which has no look-around."""

import re

# An escape, a class, the opening of a group, or one other character.
_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")


def followable(pattern: str) -> list[str]:
    """Patterns that every match of this one also matches. Only itself, where nothing had to be given up."""
    pieces: list[str] = _PIECE.findall(pattern)
    if any(map(_BACK_REFERENCE.match, pieces)):
        return []
    kept: list[str] = []
    conditions = []  # from look-aheads at the very start
    place = 0
    is_one_way = not _has_alternatives(pieces)
    while place < len(pieces):
        piece = pieces[place]
        if piece.startswith("(?"):
            end = _group_end(pieces, place)
            if piece == "(?=" and kept == ["^"] and is_one_way:
                conditions += followable(f"^(?:{''.join(pieces[place + 1 : end])})")
            place = end
        elif piece not in (r"\b", r"\B"):
            kept.append(piece)
        place += 1
    return ["".join(kept), *conditions]


def _group_end(pieces: list[str], start: int) -> int:
    """Where the look-around that opens at `start` closes."""
    depth = 0
    for place in range(start, len(pieces)):
        depth += _depth_change(pieces[place])
        if depth == 0:
            return place
    return len(pieces)


def _has_alternatives(pieces: list[str]) -> bool:
    """Whether there is a | outside every group."""
    depth = 0
    for piece in pieces:
        depth += _depth_change(piece)
        if piece == "|" and depth == 0:
            return True
    return False


def _depth_change(piece: str) -> int:
    if piece.startswith("("):
        return 1
    return -1 if piece == ")" else 0


def other_than(words: list[str]) -> str:
    """A pattern for every string but these."""

    def branch(rests: list[str]) -> str:
        firsts = sorted({rest[0] for rest in rests if rest})
        listed = "".join(map(_escaped, firsts))
        ways = [f"[^{listed}][\\s\\S]*" if firsts else r"[\s\S]+"]
        if "" not in rests:  # no word ends here, so the string may
            ways.append("")
        ways += [_escaped(first) + branch([rest[1:] for rest in rests if rest[:1] == first]) for first in firsts]
        return f"(?:{'|'.join(ways)})"

    return f"^{branch(words)}$"


def _escaped(char: str) -> str:
    return f"\\x{ord(char):02x}" if char.isascii() and not char.isalnum() else char
