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
_SLOT_RULES = {KEY: "/[a-zA-Z0-9_.-]+/", ID: "/[a-zA-Z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_SLOT = re.compile(f"([{''.join(_SLOT_RULES)}])")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


class Rules:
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
        if len(self._nested) == 1 and start == "@nested0":
            return json.dumps({"grammars": self._nested})
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._nested]})

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def once(self, key: Hashable, make: Callable[[], str | None]) -> str | None:
        """For a part that references could otherwise have made again and again."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def recursive_rule(self, expression: Callable[[str], str]) -> str:
        """`expression` gets the rule's own name."""
        place = len(self._lines)
        self._lines.append("")
        self._lines[place] = f"rule{place}: {expression(f'rule{place}')}"
        return f"rule{place}"

    def in_order(self, members: list[tuple[str, bool]], separator: str) -> str:
        """Each member comes with whether it is required."""
        as_first = as_later = '""'  # the members from here on, where none came before and where some did
        for member, required in reversed(members):
            as_first = self.rule(f"{member} {as_later}" + ("" if required else f" | {as_first}"))
            as_later = self.rule(f"({separator} {member}){'' if required else '?'} {as_later}")
        return as_first

    def json(self, schema: dict[str, Any]) -> str:
        """Passes over the keywords that cannot be enforced, and takes `oneOf` for `anyOf`."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": True}
        return self._nest({"json_schema": schema | {"x-guidance": options}})

    def lark(self, source: str) -> str:
        return self._nest({"lark_grammar": source})

    def marker(self, text: str) -> str:
        """Exactly this text, made of control tokens as far as the vocabulary has them."""
        return " ".join(self._piece(piece) for piece in self._split(text))

    def spell(self, pattern: str, slots: dict[str, str] | None = None) -> str:
        """Each atom is a lexeme, since the lexer never goes back and another option may start in the same way.

        Line breaks, and white space at either end, may be left out.
        """
        parts = []
        found = [atom for piece in self._split(pattern) for atom in ([piece] if piece in self.tokens else atoms(piece))]
        for place, atom in enumerate(found):
            if atom.isspace():
                parts.append(literal(atom) + "?" * ("\n" in atom or place in (0, len(found) - 1)))
            else:
                pieces = _SLOT.split(fill(atom, slots or {}))
                parts += [_SLOT_RULES.get(piece) or self.marker(piece) for piece in pieces if piece]
        return " ".join(parts) or '""'

    def spell_any(self, patterns: Iterable[str], slots: dict[str, str] | None = None) -> str:
        return one_of([self.spell(pattern, slots) for pattern in patterns if ANY not in pattern])

    def text_without(self, *markers: str) -> str:
        return self._define("TEXT", f"/(?s:.+)/{_excluding(markers)}") + "?"

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first marker."""
        first, *rest = pieces = self._split(marker)
        if first in self.tokens:
            return f"{self.text_without(marker)} {self.marker(marker)}"
        if rest:  # no text can hold the token that comes next, so the lexeme ends there
            text = self._define("TEXT", f"/(?s:.*){_escaped(first)}/{_excluding([marker])}")
            return " ".join([text, *map(self._piece, pieces[1:])])
        return self._define("through", f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def _piece(self, piece: str) -> str:
        return f"<[{self.tokens[piece]}]>" if piece in self.tokens else literal(piece)

    def _split(self, text: str) -> list[str]:
        """Into control tokens and the text between them."""
        if text not in self._splits:
            tokens = [each for each in (*TAG.findall(text), *self._untagged) if each in self.tokens and each in text]
            spellings = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
            self._splits[text] = [piece for piece in re.split(f"({spellings})", text) if piece]
        return self._splits[text]

    def _define(self, kind: str, expression: str, options: str = "") -> str:
        if (name := self._names.get(key := f"{kind} {expression}")) is None:
            name = self._names[key] = f"{kind}{len(self._lines)}"
            self._lines.append(f"{name}{options}: {expression}")
        return name

    def _nest(self, grammar: dict[str, Any]) -> str:
        name = f"nested{len(self._nested)}"
        self._nested.append({"name": name} | grammar)
        return f"@{name}"


def _escaped(text: str) -> str:
    return re.escape(text).replace("/", r"\/").replace("\\\n", r"\n")


def _excluding(markers: Iterable[str]) -> str:
    return "".join(f" & ~/(?s:.*){_escaped(marker)}(?s:.*)/" for marker in markers)
