"""Rewrites a Lark grammar of texts as the grammar of their spellings between JSON's quotes."""

import contextlib
import json
import re

from server.text.formats.arguments import dump

# Closing marks are optional, or each that is missing would have the rest of the line searched again.
_LARK_PIECE = re.compile(
    r"(?://|#)[^\n]*"
    r"|%import[ \t]+common(?:\.(?P<one>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?|[ \t]*\((?P<many>[\w\s,]*)\))"
    r'|"(?P<low>\\?.)"[ \t]*\.\.[ \t]*"(?P<high>\\?.)"'
    r'|"(?P<literal>(?:[^"\\\n]|\\.)*)"?'
    r"|/(?P<regex>(?:[^/\\\n]|\\.)+)/?(?P<flags>[imslux]*)"
)
# What is not a character, and then what is one: a class, an escape or itself.
_REGEX_PIECE = re.compile(
    r"(\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\{[\d,]*\}|\\[AzbB]|[()|*+?^$])"
    r"|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]?|\\[pPxu]\{[^}]*\}?|\\x..|\\u....|\\[pP].|\\.|.",
    re.DOTALL,
)
_ESCAPED = '"\\\n\r\t'
# Those of Lark's common terminals that can hold one of these characters.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
}
_HELD = "\0"  # stands for a piece while the names around it are rewritten
_DEFINITION = re.compile(r"^[ \t]*[?!]?([a-z_][\w-]*)(\[[^\n:]*)?[ \t]*:(.*(?:\n\s*\|.*)*)", re.MULTILINE)
_RULE_NAME = re.compile(r"(?<![\w-])_?[a-z][\w-]*")
_DEEPEST = 100


def lark_in_json(source: str) -> str:
    """Rewrites each literal, regular expression and import of the grammar, and fuses the rules around them."""
    source = source.replace(_HELD, "")
    pieces = map(_piece_in_json, _LARK_PIECE.finditer(source))
    outline = _fused(_LARK_PIECE.sub(_HELD, source))
    return re.sub(_HELD, lambda _: next(pieces), outline)


def _fused(outline: str) -> str:
    """Makes a terminal of each rule that does not recurse.

    The lexer looks only one byte ahead, and at a backslash it cannot tell an escape that goes on with one terminal from
    one that starts the next.
    """
    outline = re.sub(r"->[ \t]*[\w-]+", "", outline)
    plain = set() if "%ignore" in outline else _plain_rules(outline)
    names = {name: f"FUSED_{number}" for number, name in enumerate(sorted(plain))}
    outline = re.sub(r"^[ \t]*[?!]", "", outline, flags=re.MULTILINE)
    fused = _RULE_NAME.sub(lambda name: names.get(name[0], name[0]), outline)
    return f"{fused}\nstart: {names['start']}" if "start" in names else fused


def _plain_rules(outline: str) -> set[str]:
    """The names of the rules that are made only of terminals and of other such rules."""
    uses = {
        name: set(_RULE_NAME.findall(body))
        for name, options, body in _DEFINITION.findall(outline)
        if _RULE_NAME.fullmatch(name) and not options and "<" not in body
    }
    plain: set[str] = set()
    for _ in range(_DEEPEST):
        found = {name for name, used in uses.items() if name not in plain and used <= plain}
        if not found:
            break
        plain |= found
    return plain


def _piece_in_json(piece: re.Match[str]) -> str:
    if piece["regex"]:
        return f"/{_regex_in_json(piece['regex'], 's' in piece['flags'])}/{piece['flags']}"
    if piece["low"]:
        low, high = (f"\\u{ord(_unescaped(each)[0]):04x}" for each in (piece["low"], piece["high"]))
        return f"/{_regex_in_json(f'[{low}-{high}]')}/"
    if piece["literal"]:
        return dump(dump(_unescaped(piece["literal"]))[1:-1])
    if names := piece["one"] or piece["many"]:
        return "\n".join(_import_in_json(name, piece["alias"] or name) for name in re.findall(r"\w+", names))
    return piece[0]


def _import_in_json(name: str, alias: str) -> str:
    return f"{alias}: /{_regex_in_json(_COMMON[name])}/" if name in _COMMON else f"%import common.{name} -> {alias}"


def _unescaped(literal: str) -> str:
    """The text that a Lark literal stands for, or the literal as it is if it is malformed."""
    with contextlib.suppress(ValueError):
        return str(json.loads('"' + re.sub(r"\\x|(\\.)", lambda escape: escape[1] or r"\u00", literal) + '"'))
    return literal


def _regex_in_json(pattern: str, dot_is_all: bool = False) -> str:
    dot = r"[\s\S]" if dot_is_all or re.search(r"\(\?[a-zA-Z]*s", pattern) else r"[^\n]"
    return _REGEX_PIECE.sub(lambda piece: piece[1] or _character_in_json(dot if piece[0] == "." else piece[0]), pattern)


def _character_in_json(characters: str) -> str:
    """Rewrites one character or class of a regular expression, so that it matches JSON's escapes for it."""
    import regex  # unlike `re`, it knows Unicode's classes

    try:
        escaped = [char for char in _ESCAPED if regex.fullmatch(characters, char)]
    except regex.error:
        escaped = []
    if len(characters) == 1 and not escaped:
        return characters
    ways = []
    if len(characters) > 1:
        ways.append(rf'[{characters}&&[^"\\\x00-\x1f]]')
    ways += [dump(char)[1:-1].replace("\\", "\\\\") for char in escaped]
    return f"(?:{'|'.join(ways)})"
