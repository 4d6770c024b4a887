"""Puts an llguidance grammar together. Each method gives a Lark expression, and keeps the rules that it needs."""

import json
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from server.text.formats.pattern import ANY, ID, INDEX, KEY, TAG, atoms, fill
from server.text.tokenizer import Tokenizer

# At most one of these between two JSON tokens: left unbounded, a cold model may write white space until it is cut off.
_JSON_SPACE = r" |\n{1,2}[ \t]{0,24}"
GAP = r"/[ \n]{1,4}/?"
_PLACEHOLDER_RULES = {KEY: "/[a-zA-Z0-9_.-]+/", ID: "/[a-zA-Z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_PLACEHOLDER = re.compile(f"([{''.join(_PLACEHOLDER_RULES)}])")


def literal(text: str) -> str:
    """The Lark expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


class Rules:
    """The rules of one grammar, while it is being put together."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # llguidance never matches these tokens by their spelling. Besides the special ones, it counts all in <...>.
        self.tokens = {
            added.content: token
            for token, added in tokenizer.added.items()
            if added.special
            or (added.content.startswith("<") and added.content.endswith(">") and token not in tokenizer.html_ids)
        }
        self._untagged = [spelling for spelling in self.tokens if not TAG.fullmatch(spelling)]
        self._splits: dict[str, list[str]] = {}
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._nested: list[dict[str, Any]] = []
        self._made: dict[Hashable, str | None] = {}

    def build(self, start: str) -> str:
        """The finished grammar, as llguidance's JSON, in which a reply is the expression `start`."""
        if len(self._nested) == 1 and start == "@nested0":
            return json.dumps({"grammars": self._nested})
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._nested]})

    def rule(self, expression: str) -> str:
        """The name of a rule for this expression."""
        return self._define("rule", expression)

    def once(self, key: Hashable, make: Callable[[], str | None]) -> str | None:
        """What `make` gives the first time for this key, for a part that references could ask for again and again."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def recursive_rule(self, expression: Callable[[str], str]) -> str:
        """The name of a rule that refers to itself. `expression` gets that name."""
        place = len(self._lines)
        self._lines.append("")
        self._lines[place] = f"rule{place}: {expression(f'rule{place}')}"
        return f"rule{place}"

    def in_order(self, members: list[tuple[str, bool]], separator: str) -> str:
        """The members in this order, with the separator between them. Each comes with whether it is required."""
        as_first = '""'  # the members from here on, where none came before
        as_later = '""'  # and where some did
        for member, required in reversed(members):
            if required:
                as_first = self.rule(f"{member} {as_later}")
                as_later = self.rule(f"({separator} {member}) {as_later}")
            else:
                as_first = self.rule(f"{member} {as_later} | {as_first}")
                as_later = self.rule(f"({separator} {member})? {as_later}")
        return as_first

    def json(self, schema: dict[str, Any]) -> str:
        """JSON that fits the schema. Passes over keywords that cannot be enforced, and takes `oneOf` for `anyOf`."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": True}
        return self._nest({"json_schema": schema | {"x-guidance": options}})

    def lark(self, source: str) -> str:
        """Text that matches a whole Lark grammar of its own."""
        return self._nest({"lark_grammar": source})

    def marker(self, text: str) -> str:
        """Exactly this text, made of control tokens as far as the vocabulary has them."""
        return " ".join(self._piece(piece) for piece in self._split(text))

    def spell(self, pattern: str, values: dict[str, str] | None = None) -> str:
        """Text that matches a pattern of `formats.pattern`, with these values for its placeholders.

        Each atom is a lexeme, since the lexer never goes back and another option may start in the same way.
        Line breaks, and white space at either end, may be left out.
        """
        found: list[str] = []
        for piece in self._split(pattern):
            found += [piece] if piece in self.tokens else atoms(piece)
        parts = []
        for place, atom in enumerate(found):
            if atom.isspace():
                is_optional = "\n" in atom or place in (0, len(found) - 1)
                parts.append(f"{literal(atom)}?" if is_optional else literal(atom))
            else:
                pieces = _PLACEHOLDER.split(fill(atom, values or {}))
                parts += [_PLACEHOLDER_RULES.get(piece) or self.marker(piece) for piece in pieces if piece]
        return " ".join(parts) or '""'

    def spell_any(self, patterns: Iterable[str], values: dict[str, str] | None = None) -> str:
        """Text that matches one of the patterns, leaving out those that are only for reading."""
        return one_of([self.spell(pattern, values) for pattern in patterns if ANY not in pattern])

    def text_without(self, *markers: str) -> str:
        """Any text, or none, that holds none of the markers."""
        return self._define("TEXT", f"/(?s:.+)/{_excluding(markers)}") + "?"

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first marker."""
        first, *rest = self._split(marker)
        if first in self.tokens:
            return f"{self.text_without(marker)} {self.marker(marker)}"
        if rest:  # no text can hold the token that comes next, so the lexeme ends there
            text = self._define("TEXT", f"/(?s:.*){_escaped(first)}/{_excluding([marker])}")
            return " ".join([text, *map(self._piece, rest)])
        return self._define("through", f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def _piece(self, piece: str) -> str:
        return f"<[{self.tokens[piece]}]>" if piece in self.tokens else literal(piece)

    def _split(self, text: str) -> list[str]:
        """Cuts text into control tokens and the text between them."""
        if text not in self._splits:
            tokens = [each for each in (*TAG.findall(text), *self._untagged) if each in self.tokens and each in text]
            spellings = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
            self._splits[text] = [piece for piece in re.split(f"({spellings})", text) if piece]
        return self._splits[text]

    def _define(self, kind: str, expression: str, options: str = "") -> str:
        """Adds a line for the expression unless there is one, and gives its name, which begins with `kind`."""
        key = f"{kind} {expression}"
        if key not in self._names:
            name = f"{kind}{len(self._lines)}"
            self._names[key] = name
            self._lines.append(f"{name}{options}: {expression}")
        return self._names[key]

    def _nest(self, grammar: dict[str, Any]) -> str:
        name = f"nested{len(self._nested)}"
        self._nested.append({"name": name} | grammar)
        return f"@{name}"


def _escaped(text: str) -> str:
    return re.escape(text).replace("/", r"\/").replace("\\\n", r"\n")


def _excluding(markers: Iterable[str]) -> str:
    """What to put after a terminal's regular expression so that it holds none of the markers."""
    return "".join(f" & ~/(?s:.*){_escaped(marker)}(?s:.*)/" for marker in markers)
