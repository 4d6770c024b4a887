"""Matches a schema's regular expressions, which are JavaScript's, as JavaScript and the grammar do."""

import functools

import regex

# In JavaScript these four know only ASCII. Each is spelled as the inside of a class.
_SHORTHANDS = {
    r"\d": "0-9",
    r"\w": "0-9A-Za-z_",
    r"\D": r"\x00-\x2f\x3a-\U0010ffff",
    r"\W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
}
_OUTSIDE_A_CLASS = {"$": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "[^]": r"[\s\S]"}
_ESCAPE = r"\\[ux]\{\p{AHex}+\}|\\u[dD][89abAB]\p{AHex}{2}\\u\p{AHex}{4}|\\k<\w+>|\\c[A-Za-z]|\\."
_CLASS = r"\[(?:\\.|[^\]\\])*\]"


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern is found anywhere in the text."""
    return bool(regex.search(_for_python(pattern), text))


@functools.lru_cache(256)
def _for_python(pattern: str) -> str:
    """Translates a JavaScript pattern for `regex`.

    Python's own spellings pass unchanged, since Pydantic's users write them.
    """
    return str(regex.sub(rf"{_ESCAPE}|{_CLASS}|\$", lambda piece: _piece(piece[0]), pattern))


def _piece(piece: str) -> str:
    """Translates an escape, a whole character class or a `$`."""
    if piece in _OUTSIDE_A_CLASS:
        return _OUTSIDE_A_CLASS[piece]
    if piece in _SHORTHANDS:
        return f"[{_SHORTHANDS[piece]}]"
    if piece.startswith("["):
        # A dash beside a shorthand is itself, and no range.
        return str(regex.sub(rf"-?\\[dDwW]-?|{_ESCAPE}", lambda each: _within_a_class(each[0]), piece))
    return _escape(piece)


def _within_a_class(piece: str) -> str:
    """Translates an escape inside a character class, with any dashes beside a shorthand."""
    if ranges := _SHORTHANDS.get(piece.strip("-")):
        return ranges + r"\-" if "-" in piece else ranges
    return _escape(piece)


def _escape(escape: str) -> str:
    """Translates the escapes that Python spells differently: named references, code points and control characters."""
    if escape.startswith(r"\k<"):
        return f"(?P={escape[3:-1]})"
    if escape.startswith((r"\u{", r"\x{")):
        return rf"\U{int(escape[3:-1], 16):08x}"
    if escape.startswith(r"\u") and len(escape) == 12:  # a pair of surrogates
        character = bytes.fromhex(escape.replace(r"\u", "")).decode("utf-16-be")
        return rf"\U{ord(character):08x}"
    if escape.startswith(r"\c") and len(escape) == 3:
        return rf"\x{ord(escape[2]) % 32:02x}"
    return escape
