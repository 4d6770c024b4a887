"""The grammar of tool calls in whatever format is described."""

from functools import partial
from typing import Any

from server.text.conversation import CustomInput, Tool
from server.text.formats.arguments import (
    Parameter,
    is_free_text,
    is_text_or_null,
    kinds_of,
    options_of,
    parameters_of,
    schema_of,
    separable_part,
    standalone,
    words_of,
)
from server.text.formats.pattern import KEY, NAME
from server.text.formats.tool_format import Envelope, Object, Pair, Pairs, ToolFormat
from server.text.grammar_rules import GAP, Rules, literal, one_of
from server.text.tools.custom import INPUT, input_grammar
from server.text.tools.quoted_grammar import QuotedGrammar

_DEEPEST = 3


def calls_grammar(rules: Rules, format: ToolFormat, tools: list[Tool], most: int | None) -> str:
    """What follows the format's trigger: one or more calls of these tools."""
    each = [f"{rules.spell_any(format.heads, {NAME: tool.name})} {_arguments(rules, format, tool)}" for tool in tools]
    gap = GAP if format.trigger else ""
    blank_line = r'"\n"?' if format.tail.startswith("\n") else ""  # some leave one where there are no arguments
    call = rules.rule(f"{one_of(each)} {blank_line} {rules.spell(format.tail.rstrip())} {gap}")
    openers = [opener.partition(format.trigger)[2] if format.trigger else opener for opener in format.openers]
    times = "*" if most is None else f"{{0,{most - 1}}}"
    more = f"({rules.spell(format.again)} {call}){times}" if most != 1 and format.again is not None else ""
    return rules.rule(f"{gap} {rules.spell_any(openers)} {call} {more} {rules.spell(format.closers[0])}")


def _arguments(rules: Rules, format: ToolFormat, tool: Tool) -> str:
    """One tool's arguments, with their envelope if the format has one."""
    arguments = format.arguments
    schema = schema_of(tool)
    if tool.custom and tool.custom.syntax != "text":
        value = _custom_input(rules, arguments, tool.custom)
    elif isinstance(arguments, Pairs):
        value = _pairs(rules, arguments, schema)
    elif isinstance(arguments, Object) and arguments.quote:
        value = QuotedGrammar(rules, arguments.quote, schema, tool.strict).value(schema)
    else:
        value = rules.json(schema)
    if isinstance(arguments, Envelope):
        return f"{rules.spell(arguments.before, {NAME: tool.name})} {value} {rules.spell_any(arguments.afters)}"
    return value


def _custom_input(rules: Rules, arguments: Object | Envelope | Pairs, custom: CustomInput) -> str:
    """The tool's own grammar, as the one string of its arguments."""
    if isinstance(arguments, Object) and arguments.quote:
        quote = rules.marker(arguments.quote)
        return f'"{{" "{INPUT}" ":" {quote} {rules.lark(input_grammar(custom, in_json=False))} {quote} "}}"'
    if isinstance(arguments, Pairs):
        for pair in arguments.spellings:
            if "string" in pair.kinds:
                text = rules.lark(input_grammar(custom, in_json=False))
                return f"{_head(rules, pair, INPUT)} {text} {rules.marker(pair.named(INPUT).tail)}"
    string = rf'"\"" {rules.lark(input_grammar(custom, in_json=True))} "\""'
    if isinstance(arguments, Pairs):
        return f"{_head(rules, arguments.spellings[0], INPUT)} {string} {rules.marker(arguments.spellings[0].tail)}"
    return rf'"{{" "\"{INPUT}\"" ":" " "? {string} "}}"'


def _pairs(rules: Rules, pairs: Pairs, schema: dict[str, Any]) -> str:
    """Arguments that come one by one: the schema's properties in order, or any pairs where it has no such list."""
    separator = rules.spell(pairs.separator)
    parameters = parameters_of(schema if pairs.are_keywords else separable_part(schema))
    if parameters is not None:
        listed = [(_parameter(rules, pairs, each, schema), each.required) for each in parameters]
        return rules.in_order(listed, separator)
    if pairs.are_keywords:
        return f'"**" {rules.json(schema)}'
    one = one_of([_any_pair(rules, pair) for pair in pairs.spellings])
    return f"({one} ({separator} {one})*)?"


def _any_pair(rules: Rules, pair: Pair) -> str:
    """A pair with any key and any value."""
    end, key, rest = pair.tail.lstrip().partition(KEY)
    return f"{_head(rules, pair)} {rules.text_through(end)} {rules.spell(key + rest)}"


def _nested(rules: Rules, pairs: Pairs, schema: dict[str, Any], root: dict[str, Any], depth: int) -> str | None:
    """An object's or an array's members as pairs. Deeper ones are in JSON. An array's own rules are not held."""
    if depth > _DEEPEST:
        return None
    if schema.get("type") == "object" and (parameters := parameters_of(schema)) is not None:
        listed = [(_parameter(rules, pairs, each, root, depth + 1), each.required) for each in parameters]
        return rules.in_order(listed, rules.spell(pairs.separator))
    items = schema.get("items", {})
    if schema.get("type") == "array" and isinstance(items, dict):
        return _parameter(rules, pairs, Parameter(pairs.item, items, True), root, depth + 1) + "*"
    return None


def _parameter(rules: Rules, pairs: Pairs, parameter: Parameter, root: dict[str, Any], depth: int = 0) -> str:
    """One argument, in each of the ways that its value may be spelled.

    A string is bare where the reader is sure to take it for one. Other values, and other strings, are in JSON.
    """
    options = options_of(parameter.schema, root)
    ways = []
    unspelled = options  # those for which there is no way yet
    spellings = [pair.named(parameter.name) for pair in pairs.spellings]
    for option in options if pairs.item else ():
        key = str(option.get("type")), id(option.get("properties")), id(option.get("items")), depth, *option
        if members := rules.once(key, partial(_nested, rules, pairs, option, root, depth)):
            ways.append(f"{_head(rules, spellings[0], parameter.name)} {members} {rules.spell(spellings[0].tail)}")
            unspelled = [each for each in unspelled if each is not option]
    for pair in spellings:
        if "string" not in pair.kinds:
            continue
        head = _head(rules, pair, parameter.name)
        is_typed = pair.kinds == {"string"}
        if any(map(is_free_text, options)) and (is_typed or is_text_or_null(options)):
            ways.append(f"{head} {rules.text_through(pair.tail.lstrip())}")
            unspelled = [each for each in unspelled if is_typed and each.get("type") != "string"]
        elif words := [word for each in options for word in words_of(each)]:
            ways.append(f"{head} {one_of([literal(word) for word in words])} {rules.marker(pair.tail)}")
            unspelled = [each for each in unspelled if not words_of(each)]
    if unspelled:
        schema = parameter.schema if unspelled == options else {"anyOf": unspelled}
        value = rules.json(standalone(schema, root))
        in_json = [pair for pair in spellings if pair.kinds != {"string"}]
        fitting = [pair for pair in in_json if pair.kinds & kinds_of(unspelled)]
        for pair in fitting or in_json[:1]:
            ways.append(f"{_head(rules, pair, parameter.name)} {value} {rules.marker(pair.tail)}")
    return rules.rule(one_of(ways))


def _head(rules: Rules, pair: Pair, key: str = KEY) -> str:
    """A pair's head. White space at its end is required, since the reader would otherwise take it from the value."""
    head = pair.head.rstrip()
    return f"{rules.spell(head, {KEY: key})} {rules.marker(pair.head[len(head) :])}"
