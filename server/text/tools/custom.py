"""Custom tools, which take plain text. No model has a format for that, so it is shown a function of one string."""

import json

from server.text.conversation import CustomInput, Tool, ToolCall
from server.text.formats.arguments import dump
from server.text.grammar_check import check_length
from server.text.tools.lark_in_json import lark_in_json

INPUT = "input"

_PARAMETERS = {
    "type": "object",
    "properties": {INPUT: {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": [INPUT],
    "additionalProperties": False,
}


def custom_tool(name: str, description: str, custom: CustomInput) -> Tool:
    """The function that stands for a custom tool. Its description shows the model the input's grammar."""
    if custom.syntax != "text":
        kind = "Lark grammar" if custom.syntax == "lark" else "regular expression"
        description = f"{description}\n\nThe input must match this {kind}:\n{custom.definition}".lstrip()
    return Tool(name, description, _PARAMETERS, custom=custom)


def custom_call(call_id: str, name: str, text: str) -> ToolCall:
    """An earlier call of a custom tool, as a call of that function."""
    return ToolCall(call_id, name, dump({INPUT: text}))


def input_grammar(custom: CustomInput, in_json: bool) -> str:
    """The Lark grammar of a tool's input. With `in_json`, that of the same texts between JSON's quotes."""
    from llguidance import LLMatcher

    source = custom.definition
    check_length(source, "tools")
    if custom.syntax == "regex":
        source = json.loads(LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"]
    return lark_in_json(source) if in_json else source
