"""LFM2: a list of Python calls, <|tool_call_start|>[f(x=1), g(y="a")]<|tool_call_end|>."""

from server.text.conversation import Tool
from server.text.grammar_rules import Rules, literal, one_of
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import Reading, Scanner
from server.text.parsing.tool_format import Call, WritableFormat
from server.text.tools.arguments import dump, parameters_of, read_literal, schema_of

_OPENER, _CLOSER = "<|tool_call_start|>", "<|tool_call_end|>"


class Lfm2(WritableFormat):
    name = "lfm2"
    opener = _OPENER
    markers = (_OPENER, _CLOSER)

    def read(self, scanner: Scanner, builder: DeltaBuilder, tools: dict[str, Tool]) -> Reading[None]:
        yield from scanner.accept("[")
        while (name := (yield from scanner.word())) and (yield from scanner.take("(")):
            builder.begin_call(name)
            if not (yield from _read_arguments(scanner, builder)):
                break
            builder.end_call()
            yield from scanner.accept(",")
        yield from scanner.accept("]")
        yield from scanner.accept(_CLOSER)

    def grammar(self, rules: Rules, tools: list[Tool], many: bool) -> str:
        call = rules.rule(one_of([f'{literal(tool.name + "(")} {_arguments(rules, tool)} ")"' for tool in tools]))
        more = f'(", " {call})*' if many else ""
        return f'"[" {call} {more} "]" {rules.marker(_CLOSER)}'

    def write(self, calls: list[Call]) -> str:
        written = [f"{name}({', '.join(f'{key}={dump(given[key])}' for key in given)})" for name, given in calls]
        return f"{_OPENER}[{', '.join(written)}]{_CLOSER}"


def _read_arguments(scanner: Scanner, builder: DeltaBuilder) -> Reading[bool]:
    if (yield from scanner.accept("**")):
        return (yield from scanner.value(builder.arguments)) and (yield from scanner.accept(")"))
    lead = "{"
    while not (yield from scanner.accept(")")):
        key = yield from scanner.word()
        if not (key and (yield from scanner.accept("="))) or (text := (yield from scanner.whole_value("\"'"))) is None:
            if lead == "{":
                builder.arguments(lead)  # left open, so that nobody takes this for a call without arguments
            return False
        builder.arguments(f"{lead}{dump(key)}: {dump(read_literal(text))}")
        lead = ", "
        yield from scanner.accept(",")
    if lead != "{":
        builder.arguments("}")
    return True


def _arguments(rules: Rules, tool: Tool) -> str:
    """Keywords in the schema's order with JSON values or, for a schema that cannot be taken apart, `**{...}`."""
    parameters = parameters_of(tool)
    if parameters is None:
        return f'"**" {rules.json(schema_of(tool), not tool.strict)}'
    as_first, as_later = "", ""  # the parameters from here on, where none came before and where some did
    for parameter in reversed(parameters):
        one = f"{literal(parameter.name + '=')} {rules.json(parameter.schema, not tool.strict)}"
        given = f"{one} {as_later}"
        as_first = rules.rule(given if parameter.required else f"{given} | {as_first}" if as_first else f"({given})?")
        as_later = rules.rule(f'(", " {one}){"" if parameter.required else "?"} {as_later}')
    return as_first
