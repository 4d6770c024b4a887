"""The grammar of values with bare keys and a token around strings, as Gemma 4 writes them: {a:<|"|>b<|"|>,c:[1]}."""

from functools import cached_property
from typing import Any

from server.text.formats.arguments import is_free_text, keywords, options_of, parameters_of, standalone, words_of
from server.text.grammar_rules import Rules, literal, one_of

_DEEPEST = 24
_MOST_COUNTED = 64  # items, since a count is spelled out in rules
_BARE_KEY = "/[a-zA-Z_][a-zA-Z0-9_.-]*/"
_NUMBER = r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?([eE][+-]?[0-9]{1,2})?/"


class QuotedGrammar:
    """Makes rules for the parts of one tool's schema, `root`.

    A part that has no rule here is held to JSON, which the reader takes too.
    """

    def __init__(self, rules: Rules, quote: str, root: dict[str, Any], strict: bool) -> None:
        self._rules = rules
        self._root = root
        self._strict = strict
        self._quote = rules.marker(quote)
        self._string = f"{self._quote} {rules.text_through(quote)}"
        self._made: dict[int, tuple[dict[str, Any], str]] = {}  # by a schema's id, which keeping it keeps unique
        self._open: list[int] = []  # the schemas that are being worked on

    def value(self, schema: dict[str, Any]) -> str:
        """The expression for a value that fits the schema."""
        return one_of([self._option(each) for each in options_of(schema, self._root)])

    def _option(self, schema: dict[str, Any]) -> str:
        """The rule for a schema that is no union, made only once. One that holds itself is in JSON the second time."""
        if id(schema) in self._open or len(self._open) > _DEEPEST:
            return self._json(schema)
        if id(schema) not in self._made:
            self._open.append(id(schema))
            self._made[id(schema)] = schema, self._rules.rule(self._own(schema) or self._json(schema))
            self._open.pop()
        _, rule = self._made[id(schema)]
        return rule

    def _own(self, schema: dict[str, Any]) -> str | None:
        """The schema in this notation, or None where only JSON's grammar can hold a value to it."""
        used = keywords(schema)
        kind = schema.get("type")
        if not used:
            return self._anything
        if (words := words_of(schema)) and used <= {"type", "enum", "const"}:
            return f"{self._quote} {one_of([literal(word) for word in words])} {self._quote}"
        if is_free_text(schema) or (kind == "string" and not self._strict and not used & {"enum", "const"}):
            return self._string
        if kind == "array" and (used <= {"type", "items", "minItems", "maxItems"} or not self._strict):
            return self._array(schema.get("items", {}), schema.get("minItems", 0), schema.get("maxItems"))
        if kind != "object":
            return None
        if (parameters := parameters_of(schema)) is not None:
            listed = [
                (f'{literal(each.name)} ":" {self.value(each.schema)}', each.required)
                for each in sorted(parameters, key=lambda each: each.name.lower())
            ]
            members = self._rules.in_order(listed, '","')
            return f'"{{" {members} "}}"'
        values = schema.get("additionalProperties", True)
        if used <= {"type", "additionalProperties"} and (values is True or isinstance(values, dict)):
            return _object(self.value({} if values is True else values))
        return None

    def _array(self, items: Any, least: Any, most: Any) -> str | None:
        bounds = [least] if most is None else [least, most]
        if not isinstance(items, dict) or not all(type(each) is int and 0 <= each <= _MOST_COUNTED for each in bounds):
            return None
        if most is not None and most < max(least, 1):
            return None
        item = self.value(items)
        least_more = max(least - 1, 0)
        most_more = "" if most is None else most - 1
        more = "" if most == 1 else f'("," {item}){{{least_more},{most_more}}}'
        optional = "" if least else "?"
        return f'"[" ({item} {more}){optional} "]"'

    @cached_property
    def _anything(self) -> str:
        plain = f'{self._string} | {_NUMBER} | "true" | "false" | "null"'
        return self._rules.recursive_rule(lambda it: f'{plain} | "[" ({it} ("," {it})*)? "]" | {_object(it)}')

    def _json(self, schema: dict[str, Any]) -> str:
        return self._rules.json(standalone(schema, self._root))


def _object(value: str) -> str:
    member = f'{_BARE_KEY} ":" {value}'
    return f'"{{" ({member} ("," {member})*)? "}}"'
