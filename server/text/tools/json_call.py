"""A call written as a JSON object with a name and arguments, which several formats wrap in their own ways."""

from collections.abc import Container

from server.text.conversation import Tool
from server.text.grammar_rules import Rules, literal, one_of
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import SPACE, Reading, Scanner
from server.text.tools.arguments import dump, read_literal, schema_of


def read_call(scanner: Scanner, builder: DeltaBuilder, names: Container[str] | None = None) -> Reading[bool]:
    """Whether a whole call was read. With `names`, an object is a call only if it begins by naming one of them."""
    named, arguments = False, None
    if not (yield from scanner.accept("{")):
        return False
    while True:
        key = yield from _read_string(scanner)
        if key is None or not (yield from scanner.accept(":")):
            return False
        yield from scanner.span(SPACE)
        is_arguments = key in ("arguments", "parameters") and arguments is None
        if key == "name" and not named:
            name = yield from _read_string(scanner)
            if not name or (names is not None and name not in names):
                return False
            named = True
            builder.begin_call(name)
        elif names is not None and not named and key != "type":
            return False
        elif is_arguments and named and (yield from scanner.peek()) == "{":
            arguments = ""
            if not (yield from scanner.value(builder.arguments)):
                return False
        elif (text := (yield from scanner.whole_value())) is None:
            return False
        elif is_arguments:  # they came before the name, or as a string of JSON
            value = read_literal(text)
            arguments = value if isinstance(value, str) else text if value else ""
        if named and arguments:
            builder.arguments(arguments)
            arguments = ""
        if not (yield from scanner.accept(",")):
            break
    if closed := named and (yield from scanner.accept("}")):
        builder.end_call()
    return closed


def _read_string(scanner: Scanner) -> Reading[str | None]:
    yield from scanner.span(SPACE)
    if (yield from scanner.peek()) != '"' or (text := (yield from scanner.whole_value())) is None:
        return None
    return str(read_literal(text))


def call_grammar(rules: Rules, tools: list[Tool], key: str = "arguments", ending: str = "") -> str:
    """Split where JSON's own tokens end, as the lexer never goes back and a JSON reply may start in the same way."""
    between = f'"," " " {literal(dump(key))} ":" " "'
    calls = [f"{literal(dump(tool.name))} {between} {rules.json(schema_of(tool), not tool.strict)}" for tool in tools]
    return rules.rule(f'"{{" {literal(dump("name"))} ":" " " {one_of(calls)} {ending} "}}"')
