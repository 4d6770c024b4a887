"""The grammar of tool calls in whatever format is described."""

from typing import Any

from server.errors import ApiError
from server.text.conversation import Tool
from server.text.formats.arguments import (
    Parameter,
    is_free_text,
    is_text_or_null,
    kinds_of,
    options_of,
    parameters_of,
    schema_of,
    standalone,
    words_of,
)
from server.text.formats.pattern import KEY, NAME
from server.text.formats.tool_format import Envelope, Object, Pair, Pairs, ToolFormat
from server.text.grammar_rules import GAP, Rules, literal, one_of
from server.text.tools.quoted_grammar import QuotedGrammar


def calls_grammar(rules: Rules, format: ToolFormat, tools: list[Tool], many: bool) -> str:
    """What follows the format's trigger: one call of these tools, or with `many` one or more."""
    each = [f"{rules.spell_any(format.heads, {NAME: tool.name})} {_arguments(rules, format, tool)}" for tool in tools]
    gap = GAP if format.trigger else ""
    blank_line = r'"\n"?' if format.tail.startswith("\n") else ""  # some leave one where there are no arguments
    call = rules.rule(f"{one_of(each)} {blank_line} {rules.spell(format.tail.rstrip())} {gap}")
    openers = [opener.partition(format.trigger)[2] if format.trigger else opener for opener in format.openers]
    more = f"({rules.spell(format.again)} {call})*" if many and format.again is not None else ""
    return rules.rule(f"{gap} {rules.spell_any(openers)} {call} {more} {rules.spell(format.closers[0])}")


def _arguments(rules: Rules, format: ToolFormat, tool: Tool) -> str:
    arguments, schema = format.arguments, schema_of(tool)
    if isinstance(arguments, Pairs):
        return _pairs(rules, arguments, tool)
    if isinstance(arguments, Object) and arguments.quote:
        return QuotedGrammar(rules, arguments.quote, schema, tool.strict).value(schema)
    value = rules.json(schema, not tool.strict)
    if isinstance(arguments, Envelope):
        return f"{rules.spell(arguments.before, {NAME: tool.name})} {value} {rules.spell_any(arguments.afters)}"
    return value


def _pairs(rules: Rules, pairs: Pairs, tool: Tool) -> str:
    schema, separator = schema_of(tool), rules.spell(pairs.separator)
    if (parameters := parameters_of(schema)) is not None:
        listed = [(_parameter(rules, pairs, each, schema, tool.strict), each.required) for each in parameters]
        return rules.in_order(listed, separator)
    if pairs.are_keywords:
        return f'"**" {rules.json(schema, not tool.strict)}'
    if tool.strict:
        message = (
            f"This model writes arguments one by one, so the strict tool {tool.name!r} needs a schema that only lists "
            "properties, with no other rule for the whole object."
        )
        raise ApiError(400, message, "tools")
    one = one_of([f"{_head(rules, pair)} {rules.text_through(pair.tail.lstrip())}" for pair in pairs.spellings])
    return f"({one} ({separator} {one})*)?"


def _parameter(rules: Rules, pairs: Pairs, parameter: Parameter, root: dict[str, Any], strict: bool) -> str:
    """A string is bare where the reader is sure to take it for one. Other values, and other strings, are in JSON."""
    options = options_of(parameter.schema, root, strict)
    if strict and is_text_or_null(loose := options_of(parameter.schema, root)) and len(loose) <= len(kinds_of(loose)):
        options = loose  # a oneOf whose options cannot overlap
    ways, unspelled = [], options
    for pair in pairs.spellings:
        if "string" not in pair.kinds:
            continue
        head, is_typed = _head(rules, pair, parameter.name), pair.kinds == {"string"}
        if any(map(is_free_text, options)) and (is_typed or is_text_or_null(options)):
            ways.append(f"{head} {rules.text_through(pair.tail.lstrip())}")
            unspelled = [each for each in unspelled if is_typed and each.get("type") != "string"]
        elif words := [word for each in options for word in words_of(each)]:
            ways.append(f"{head} {one_of([literal(word) for word in words])} {rules.marker(pair.tail)}")
            unspelled = [each for each in unspelled if not words_of(each)]
    if unspelled:
        schema = parameter.schema if unspelled == options else {"anyOf": unspelled}
        value = rules.json(standalone(schema, root), not strict)
        in_json = [pair for pair in pairs.spellings if pair.kinds != {"string"}]
        for pair in [pair for pair in in_json if pair.kinds & kinds_of(unspelled)] or in_json[:1]:
            ways.append(f"{_head(rules, pair, parameter.name)} {value} {rules.marker(pair.tail)}")
    return rules.rule(one_of(ways))


def _head(rules: Rules, pair: Pair, key: str = KEY) -> str:
    """White space at its end is required, since the reader would otherwise take it from the value."""
    head = pair.head.rstrip()
    return f"{rules.spell(head, {KEY: key})} {rules.marker(pair.head[len(head) :])}"
