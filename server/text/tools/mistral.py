"""Mistral: [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}], and in later models [TOOL_CALLS]f[ARGS]{"x": 1}."""

import hashlib

from server.text.conversation import Tool
from server.text.grammar_rules import Rules, literal, one_of
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import Reading, Scanner
from server.text.parsing.tool_format import ToolFormat
from server.text.tools.arguments import schema_of
from server.text.tools.json_call import call_grammar, read_call

_OPENER, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID = "/[a-zA-Z0-9]{9}/"


class _Mistral(ToolFormat):
    name = "mistral"
    opener = _OPENER

    def history_id(self, call_id: str) -> str:
        """The templates refuse any id but one of nine letters and digits."""
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


class MistralList(_Mistral):
    markers = (_OPENER,)

    def read(self, scanner: Scanner, builder: DeltaBuilder, tools: dict[str, Tool]) -> Reading[None]:
        if (yield from scanner.accept("[")):
            while (yield from read_call(scanner, builder)) and (yield from scanner.accept(",")):
                pass
            yield from scanner.accept("]")

    def grammar(self, rules: Rules, tools: list[Tool], many: bool) -> str:
        call = call_grammar(rules, tools, ending=rf'(", \"id\": \"" {_ID} "\"")?')
        more = f'(", " {call})*' if many else ""
        return f'" "? "[" {call} {more} "]"'


class MistralNamed(_Mistral):
    def __init__(self, with_id: bool) -> None:
        self.markers = (_OPENER, _CALL_ID, _ARGS) if with_id else (_OPENER, _ARGS)

    def read(self, scanner: Scanner, builder: DeltaBuilder, tools: dict[str, Tool]) -> Reading[None]:
        name = yield from scanner.word()
        if _CALL_ID in self.markers and (yield from scanner.accept(_CALL_ID)):
            yield from scanner.word()
        if name and (yield from scanner.accept(_ARGS)):
            builder.begin_call(name)
            if (yield from scanner.value(builder.arguments)):
                builder.end_call()

    def grammar(self, rules: Rules, tools: list[Tool], many: bool) -> str:
        between = f"({rules.marker(_CALL_ID)} {_ID})? " if _CALL_ID in self.markers else ""
        between += rules.marker(_ARGS)
        calls = [f"{literal(tool.name)} {between} {rules.json(schema_of(tool), not tool.strict)}" for tool in tools]
        call = rules.rule(one_of(calls))
        return f"{call} ({rules.marker(_OPENER)} {call})*" if many else call
