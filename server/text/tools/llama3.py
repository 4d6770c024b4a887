"""Llama 3: a reply that starts {"name": "f", "parameters": {"x": 1}}, with semicolons between calls."""

from server.text.conversation import Tool
from server.text.grammar_rules import Rules
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import Reading, Scanner
from server.text.parsing.tool_format import ToolFormat
from server.text.tools.json_call import call_grammar, read_call

_TAG = "<|python_tag|>"  # Llama 3.1 may put this first


class Llama3(ToolFormat):
    name = "llama3"
    opener = ""
    markers = (_TAG,)

    def read(self, scanner: Scanner, builder: DeltaBuilder, tools: dict[str, Tool]) -> Reading[None]:
        yield from scanner.accept(_TAG)
        if (yield from read_call(scanner, builder, tools)):
            yield from scanner.accept(";")

    def grammar(self, rules: Rules, tools: list[Tool], many: bool) -> str:
        call = call_grammar(rules, tools, "parameters")
        first = f"{rules.marker(_TAG)}? {call}" if _TAG in rules.tokens else call
        return f'{first} ("; " {call})*' if many else first
