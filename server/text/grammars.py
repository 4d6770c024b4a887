"""The one grammar for a whole reply: its thinking, its tool calls and the format of its text."""

import json

from server.errors import ApiError
from server.text.conversation import OutputFormat, Tool, ToolChoice
from server.text.grammar_check import check_length
from server.text.grammar_rules import Rules, literal, one_of
from server.text.parsing.thinking import Thinking
from server.text.parsing.tool_format import ToolFormat
from server.text.tokenizer import Tokenizer

_GAP = r"/[ \n]{1,4}/?"


def reply_grammar(
    tokenizer: Tokenizer,
    output: OutputFormat | None,
    thinking: Thinking | None = None,
    format: ToolFormat | None = None,
    tools: tuple[Tool, ...] = (),
    choice: ToolChoice = ToolChoice(),  # noqa: B008 (frozen)
) -> str:
    """Needs an output format, or tools and their format."""
    rules = Rules(tokenizer)
    options = []
    if format and choice.mode != "none":
        allowed = [tool for tool in tools if choice.name in (None, tool.name)]
        calls = format.grammar(rules, allowed, many=choice.parallel and not choice.name)
        if format.opener:
            leads = choice.mode == "required" or output
            calls = f"{rules.marker(format.opener) if leads else rules.text_through(format.opener)} {calls}"
        options.append(calls)
    if not format or choice.mode != "required":
        if output:
            options.append(_formatted(rules, output))
        elif format:
            # A model that is refused only an opener's last character would put a space before it.
            banned = format.opener[:-1] if choice.mode == "none" else format.opener
            options.append(rules.text_without(banned) if banned else r"/[^\s{](?s:.*)/?")
    start = one_of(options) if len(options) > 1 else options[0]
    if thinking:
        thought = f"{rules.text_through(thinking.closer)} {_GAP}"
        start = f"{thought} {start}" if thinking.opened else f"({rules.marker(thinking.opener)} {thought})? {start}"
    return rules.build(start)


def _formatted(rules: Rules, output: OutputFormat) -> str:
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if output.kind == "json":
        return rules.json(output.value)
    if output.kind == "choice":
        return rules.lark(f"start: {one_of([literal(text) for text in output.value])}")
    if output.kind == "regex":
        return rules.lark(json.loads(LLMatcher.grammar_from_regex(output.value))["grammars"][0]["lark_grammar"])
    check_length(output.value, output.param)
    # llguidance's test is quadratic in blank lines, and would hold the interpreter all that time.
    is_lark = is_lark_syntax("\n".join(line for line in output.value.split("\n") if line.strip()))
    try:
        return rules.lark(output.value if is_lark else gbnf_to_lark(output.value))
    except Exception as error:  # the converter raises plain Exception
        raise ApiError(400, f"{output.param!r} is not a Lark or GBNF grammar: {error}"[:500], output.param) from None
