"""Puts an llguidance grammar together. Each method gives a Lark expression, and keeps the rules that it needs."""

import json
import re
from typing import Any

from server.text.tokenizer import Tokenizer

# At most one of these between two JSON tokens: left unbounded, a cold model may write white space until it is cut off.
_JSON_SPACE = r" |\n{1,2}[ \t]{0,24}"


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
            if added.special or (added.content.startswith("<") and added.content.endswith(">"))
        }
        self._lines: list[str] = []
        self._nested: list[dict[str, Any]] = []

    def build(self, start: str) -> str:
        if len(self._nested) == 1 and start == "@nested0":
            return json.dumps({"grammars": self._nested})
        return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._nested]})

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        """`lenient` passes over the keywords that cannot be enforced."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
        return self._nest({"json_schema": schema | {"x-guidance": options}})

    def lark(self, source: str) -> str:
        return self._nest({"lark_grammar": source})

    def marker(self, text: str) -> str:
        """A tag, made of control tokens as far as the vocabulary has them."""
        if token := next((spelling for spelling in (text, text[: text.find(">") + 1]) if spelling in self.tokens), ""):
            return f"<[{self.tokens[token]}]>" + (f" {literal(text[len(token) :])}" if token != text else "")
        return literal(text)

    def text_without(self, marker: str) -> str:
        spelling = re.escape(marker).replace("/", r"\/").replace("\\\n", r"\n")
        return self._define("TEXT", f"/(?s:.+)/ & ~/(?s:.*){spelling}(?s:.*)/") + "?"

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first marker."""
        if marker in self.tokens:
            return f"{self.text_without(marker)} {self.marker(marker)}"
        return self._define("through", f"/(?s:.*)/ {literal(marker)}", "[lazy]")

    def _define(self, kind: str, expression: str, options: str = "") -> str:
        name = f"{kind}{len(self._lines)}"
        self._lines.append(f"{name}{options}: {expression}")
        return name

    def _nest(self, grammar: dict[str, Any]) -> str:
        name = f"nested{len(self._nested)}"
        self._nested.append({"name": name} | grammar)
        return f"@{name}"
