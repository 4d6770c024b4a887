"""Qwen3-Coder and Qwen3.5: <tool_call><function=f><parameter=x>1</parameter></function></tool_call>, on lines."""

from typing import Any

from server.errors import ApiError
from server.text.conversation import Tool
from server.text.grammar_rules import Rules, literal, one_of
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.scanner import Reading, Scanner
from server.text.parsing.tool_format import ToolFormat
from server.text.tools.arguments import Parameter, dump, parameters_of, read_literal, schema_of

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_VALUE_END = "</parameter>"
_VALUE_ENDS = ("\n" + _VALUE_END, _VALUE_END)


class QwenXml(ToolFormat):
    name = "qwen-xml"
    opener = _OPENER
    markers = (_OPENER, _CLOSER)

    def read(self, scanner: Scanner, builder: DeltaBuilder, tools: dict[str, Tool]) -> Reading[None]:
        if not (name := (yield from _read_tag(scanner, "<function="))):
            return
        builder.begin_call(name)
        properties = schema_of(tools[name]).get("properties") if name in tools else None
        builder.arguments("{")
        lead = ""
        while key := (yield from _read_tag(scanner, "<parameter=")):
            schema = properties.get(key) if isinstance(properties, dict) else None
            builder.arguments(f"{lead}{dump(key)}: ")
            lead = ", "
            if not (yield from _read_value(scanner, builder, schema if isinstance(schema, dict) else {})):
                return
        if (yield from scanner.accept("</function>")):
            builder.arguments("}")
            builder.end_call()
        yield from scanner.accept(_CLOSER)

    def grammar(self, rules: Rules, tools: list[Tool], many: bool) -> str:
        functions = one_of([f"{literal(f'<function={tool.name}>')} {_parameters(rules, tool)}" for tool in tools])
        call = rules.rule(rf'"\n" {functions} "\n" "</function>" "\n" {rules.marker(_CLOSER)} "\n"?')
        return f"{call} ({rules.marker(_OPENER)} {call})*" if many else call


def _read_tag(scanner: Scanner, start: str) -> Reading[str]:
    name = (yield from scanner.word()) if (yield from scanner.accept(start)) else ""
    return name if name and (yield from scanner.take(">")) else ""


def _read_value(scanner: Scanner, builder: DeltaBuilder, schema: dict[str, Any]) -> Reading[bool]:
    """Strings are not quoted, so only the schema tells "1" from 1."""

    def within_quotes(text: str) -> None:
        if not scanner.ended:  # what is left by then is the start of a closing tag
            builder.arguments(dump(text)[1:-1])

    yield from scanner.take("\n")
    if _is_free_text(schema):
        builder.arguments('"')
        end = yield from scanner.until(_VALUE_ENDS, within_quotes)
        rest = '"'
    else:
        pieces: list[str] = []
        end = yield from scanner.until(_VALUE_ENDS, pieces.append)
        value = read_literal(text := "".join(pieces))
        misread = _only_strings(schema) and not isinstance(value, str | None)
        rest = dump(text if misread or text in _words(schema) else value)
    if end:
        builder.arguments(rest)
    return bool(end) and (yield from scanner.take(end))


def _is_free_text(schema: dict[str, Any]) -> bool:
    return schema.get("type") == "string" and schema.keys() <= {"type", "title", "description", "default", "examples"}


def _words(schema: dict[str, Any]) -> list[str]:
    words = schema.get("enum")
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else []


def _only_strings(schema: Any) -> bool:
    if isinstance(schema, dict) and isinstance(options := schema.get("anyOf"), list):
        return all(map(_only_strings, options))
    return isinstance(schema, dict) and schema.get("type") in ("string", "null", ["string", "null"], ["null", "string"])


def _parameters(rules: Rules, tool: Tool) -> str:
    parameters = parameters_of(tool)
    if parameters is not None:
        return " ".join(_parameter(rules, each, tool.strict) for each in parameters)
    if tool.strict:
        message = (
            f"This model writes arguments one by one, so the strict tool {tool.name!r} needs a schema that only lists "
            "properties, with no other rule for the whole object."
        )
        raise ApiError(400, message, "tools")
    return rf'("\n" /<parameter=[a-zA-Z0-9_.-]+>/ {rules.text_through(_VALUE_END)})*'


def _parameter(rules: Rules, parameter: Parameter, strict: bool) -> str:
    if _is_free_text(parameter.schema):
        value = rules.text_through(_VALUE_END)
    elif words := _words(parameter.schema):
        value = one_of([literal(word + _VALUE_ENDS[0]) for word in words])
    else:
        value = f"{rules.json(parameter.schema, not strict)} {literal(_VALUE_ENDS[0])}"
    return rf'("\n" {literal(f"<parameter={parameter.name}>")} "\n" {value}){"" if parameter.required else "?"}'
