"""The tools of a chat completion, and the choice among them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from server.api.fields import Fields, shorthand
from server.errors import ApiError
from server.text.conversation import CustomInput, Tool, ToolChoice
from server.text.tools.custom import custom_tool


class Function(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class InputGrammar(Fields):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Fields):
    grammar: InputGrammar | None = Field(None, description="Without one, the input is any text.")


class Custom(Fields):
    name: str
    description: str = ""
    format: InputFormat | None = None


class _Named(Fields):
    """What names a tool, by holding either `function` or `custom`."""

    function: Function | None = None
    custom: Custom | None = None

    @property
    def name(self) -> str | None:
        named = self.function or self.custom
        return named.name if named else None


class ChatTool(_Named):
    type: Literal["function", "custom"] = "function"

    def to_tool(self, param: str) -> Tool:
        if self.type == "function" and (function := self.function):
            return Tool(function.name, function.description, function.parameters, function.strict)
        if self.type == "custom" and (custom := self.custom):
            grammar = custom.format and custom.format.grammar
            wanted = CustomInput(grammar.syntax, grammar.definition) if grammar else CustomInput()
            return custom_tool(custom.name, custom.description, wanted)
        param = f"{param}.{self.type}"
        raise ApiError(400, f"{param!r} is required.", param, "missing_required_parameter")


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(fail_fast=True)


class ChatToolChoice(_Named):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "function"
    allowed_tools: AllowedTools | None = None


_Modes = Literal["none", "auto", "required"]
Choice = Annotated[ChatToolChoice | None, shorthand(lambda mode: {"type": mode}, _Modes | ChatToolChoice | None)]


def chosen_tools(
    tools: tuple[Tool, ...], given: ChatToolChoice | None, parallel: bool
) -> tuple[tuple[Tool, ...], ToolChoice]:
    """The tools that `tool_choice` leaves to the model, and that choice in its internal form."""
    if given is None:
        return tools, ToolChoice(parallel=parallel)
    if given.type == "none" or given.type == "auto" or given.type == "required":
        return tools, ToolChoice(given.type, parallel=parallel)
    if given.type != "allowed_tools" and given.name is not None:
        return tools, ToolChoice("required", given.name)
    if given.type == "allowed_tools" and (allowed := given.allowed_tools):
        names = {tool.name for tool in allowed.tools}
        choice = ToolChoice(allowed.mode, parallel=parallel, narrowed=True)
        return tuple(tool for tool in tools if tool.name in names), choice
    raise ApiError(400, f"'tool_choice.{given.type}' is required.", f"tool_choice.{given.type}")
