"""The tools of a response: those that the model is offered, under which names, and the choice among them."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from server.api.fields import Fields, shorthand
from server.api.history.transcript import Transcript
from server.errors import unsupported
from server.text.conversation import CustomInput, Tool, ToolChoice
from server.text.tools.custom import custom_tool

TOOL_SEARCH = "tool_search"

_ECHOED = {
    "function": {"type", "name", "description", "parameters", "strict"},
    "custom": {"type", "name", "description", "format"},
    TOOL_SEARCH: {"type", "execution", "description", "parameters"},
}
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def qualified(namespace: str, name: str) -> str:
    """The name by which the model knows a tool of a namespace."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class CustomFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ResponsesFunction(Fields):
    """One tool, alone or in a namespace."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: CustomFormat | None = Field(None, description="Of a custom tool.")
    execution: str = Field("server", description="Of a tool search, which is offered only if the client runs it.")
    defer_loading: bool = Field(False, description="Beside such a search, shown only once that has found it.")

    @property
    def is_offered(self) -> bool:
        """Whether the model can be shown a tool of this type."""
        return self.type in _ECHOED and (self.type != TOOL_SEARCH or self.execution == "client")

    def echo(self) -> dict[str, Any]:
        """The tool as the response repeats it."""
        fields = self.model_dump(include=_ECHOED[self.type])
        if self.type == "custom" and not (self.format and self.format.type == "grammar"):
            fields["format"] = {"type": "text"}
        if self.defer_loading:
            fields["defer_loading"] = True
        return fields

    def to_tool(self, name: str) -> Tool:
        if self.type == TOOL_SEARCH:
            return Tool(name, self.description or "Finds further tools.", self.parameters or _QUERY)
        if self.type == "function":
            return Tool(name, self.description, self.parameters, self.strict)
        given = self.format
        wanted = CustomInput(given.syntax, given.definition) if given and given.type == "grammar" else CustomInput()
        return custom_tool(name, self.description, wanted)


class ResponsesTool(ResponsesFunction):
    """A function, a custom tool, a namespace of those, or a tool search. Any other type is skipped."""

    tools: list[ResponsesFunction] = Field([], fail_fast=True)

    @property
    def is_offered(self) -> bool:
        return self.type == "namespace" or super().is_offered

    def echo(self) -> dict[str, Any]:
        if self.type != "namespace":
            return super().echo()
        members = [each.echo() for each in self.tools if each.is_offered]
        return self.model_dump(include={"type", "name", "description"}) | {"tools": members}


@dataclass(frozen=True)
class Offer:
    """A tool that the model is shown, and the namespace that it is in, if any."""

    namespace: str
    tool: ResponsesFunction


Offers = dict[str, Offer]  # by the name that the model knows each by


def _members(tools: list[ResponsesTool], transcript: Transcript) -> list[tuple[str, Offer]]:
    """Each tool that can be offered, with its name. Namespaces are opened, and other tools noted as passed over."""
    found = []
    for tool in tools:
        is_namespace = tool.type == "namespace"
        namespace = tool.name if is_namespace else ""
        members = tool.tools if is_namespace else [tool]
        for each in members:
            if each.is_offered:
                name = TOOL_SEARCH if each.type == TOOL_SEARCH else qualified(namespace, each.name)
                found.append((name, Offer(namespace, each)))
            else:
                transcript.pass_over(each.type)
    return found


def offers_of(
    declared: list[ResponsesTool], late: list[ResponsesTool], transcript: Transcript
) -> list[tuple[str, Offer]]:
    """The tools that the model is shown, each with its name: the `declared`, and those that came `late` in the history.

    A tool that arrives again replaces its earlier self. Two that are declared under one name are both kept.
    """
    own = _members(declared, transcript)
    arrived = dict(_members(late, transcript))
    has_search = any(offer.tool.type == TOOL_SEARCH for _, offer in (*own, *arrived.items()))
    shown = []
    for name, offer in own:
        is_held_back = has_search and offer.tool.defer_loading and name not in transcript.loaded
        if not is_held_back and name not in arrived:
            shown.append((name, offer))
    return shown + list(arrived.items())


class ChosenTool(Fields):
    type: str = Field(max_length=100)
    name: str = ""


class ResponsesToolChoice(ChosenTool):
    mode: Literal["auto", "required", "none"] = "auto"
    tools: list[ChosenTool] = Field([], fail_fast=True)

    def echo(self) -> str | dict[str, Any]:
        """The choice as the response repeats it."""
        if self.type == "allowed_tools":
            return self.model_dump(include={"type", "mode", "tools"})
        return self.model_dump(include={"type", "name"}) if self.type in _ECHOED else self.type

    def apply(self, offers: list[tuple[str, Offer]], choice: ToolChoice) -> tuple[list[Tool], ToolChoice]:
        """The tools that this leaves to the model, and `choice` with this one's mode and name."""
        match self.type:
            case "auto" | "required" | "none" as mode:
                choice = replace(choice, mode=mode)
            case "function" | "custom":
                name = next((name for name, offer in offers if offer.tool.name == self.name), self.name)
                choice = replace(choice, mode="required", name=name)
            case "allowed_tools":
                allowed = {each.name or each.type for each in self.tools}
                offers = [(name, offer) for name, offer in offers if {name, offer.tool.name, offer.namespace} & allowed]
                choice = replace(choice, mode=self.mode, narrowed=True)
            case other:
                raise unsupported("tool_choice", f"A 'tool_choice' of {other!r}")
        return [offer.tool.to_tool(name) for name, offer in offers], choice


_Mode = Literal["auto", "required", "none"]
Choice = Annotated[ResponsesToolChoice, shorthand(lambda mode: {"type": mode}, _Mode | ResponsesToolChoice)]
