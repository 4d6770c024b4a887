"""Hermes and Qwen: <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>."""

from server.text.conversation import Tool
from server.text.grammar_rules import Rules
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import Reading, Scanner
from server.text.parsing.tool_format import Call, WritableFormat
from server.text.tools.arguments import dump
from server.text.tools.json_call import call_grammar, read_call

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"


class Hermes(WritableFormat):
    name = "hermes"
    opener = _OPENER
    markers = (_OPENER, _CLOSER)

    def read(self, scanner: Scanner, builder: DeltaBuilder, tools: dict[str, Tool]) -> Reading[None]:
        before = builder.calls
        yield from read_call(scanner, builder)
        if builder.calls > before:
            yield from scanner.accept(_CLOSER)

    def grammar(self, rules: Rules, tools: list[Tool], many: bool) -> str:
        call = rules.rule(rf'"\n"? {call_grammar(rules, tools)} "\n"? {rules.marker(_CLOSER)} "\n"?')
        return f"{call} ({rules.marker(_OPENER)} {call})*" if many else call

    def write(self, calls: list[Call]) -> str:
        return "\n".join(f"{_OPENER}\n{dump({'name': name, 'arguments': given})}\n{_CLOSER}" for name, given in calls)
