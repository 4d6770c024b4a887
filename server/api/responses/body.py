"""The request of OpenAI's Responses protocol."""

from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import Field, model_validator

from server.api.content import Content, text_of
from server.api.fields import Fields, shorthand
from server.api.generation_body import GenerationBody
from server.errors import ApiError, unsupported
from server.inference.request import GenerationRequest
from server.inference.response_store import ResponseStore
from server.text.conversation import Conversation, Message, OutputFormat, Tool, ToolCall, ToolChoice

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output", "item_reference")


def _is_hosted(kind: object) -> bool:
    """Whether an item records the work of a tool that is not a function, and so was never offered to the model."""
    if not isinstance(kind, str) or kind in _ITEM_TYPES:
        return False
    return kind.endswith(("_call", "_output")) or kind.startswith("mcp_")


class ReasoningPart(Fields):
    text: str = ""


class InputItem(Fields):
    """A message, reasoning, a function call or its output, or a reference to a stored item."""

    type: str = Field("message", max_length=100, examples=list(_ITEM_TYPES))
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: list[ReasoningPart] = Field([], fail_fast=True)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    output: Content = None

    @model_validator(mode="before")
    @classmethod
    def _skip_hosted(cls, data: Any) -> Any:
        return {"type": data["type"]} if isinstance(data, dict) and _is_hosted(data.get("type")) else data

    def to_message(self, param: str) -> Message:
        if self.type == "reasoning":
            thoughts = [part.text or "" for part in self.content or []] or [part.text for part in self.summary]
            return Message("assistant", "", reasoning="\n".join(thoughts))
        if self.type == "function_call":
            self._require(param, "call_id", "name")
            call = ToolCall(self.call_id, _qualified(self.namespace, self.name), self.arguments)
            return Message("assistant", "", tool_calls=(call,))
        if self.type == "function_call_output":
            self._require(param, "call_id")
            return Message("tool", text_of(self.output, f"{param}.output"), tool_call_id=self.call_id)
        if self.type != "message":
            raise unsupported(f"{param}.type", f"An input item of type {self.type!r}")
        self._require(param, "role", "content")
        role = "system" if self.role == "developer" else str(self.role)
        return Message(role, text_of(self.content, f"{param}.content"))

    def _require(self, param: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) in (None, ""):
                raise ApiError(400, f"'{param}.{name}' is required.", f"{param}.{name}", "missing_required_parameter")


def to_messages(items: list[InputItem]) -> list[Message]:
    """The items of one assistant's turn, which may be its reasoning, its text and several calls, make one message."""
    singles = [item.to_message(f"input[{place}]") for place, item in enumerate(items) if not _is_hosted(item.type)]
    messages = []
    for role, group in groupby(singles, lambda message: message.role):
        parts = list(group)
        if role == "assistant":
            text = "\n".join(part.content for part in parts if part.content)
            reasoning = "\n".join(part.reasoning for part in parts if part.reasoning)
            calls = tuple(call for part in parts for call in part.tool_calls)
            parts = [Message(role, text, reasoning=reasoning, tool_calls=calls)]
        messages += parts
    return messages


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Holds the response's id, so that a reference to the item needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _resolved(item: InputItem, store: ResponseStore) -> InputItem:
    if item.type != "item_reference" and not (item.type == "message" and item.id and item.role is None):
        return item
    response = store.get(f"resp_{item.id.partition('_')[2].partition('_')[0]}", "input").response
    for stored in msgspec.json.decode(response)["output"]:
        if stored["id"] == item.id:
            return InputItem.model_validate(stored)
    raise ApiError(404, f"Item {item.id[:100]!r} was not found.", "input")


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ResponsesFunction(Fields):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ResponsesTool(ResponsesFunction):
    """A function, or a namespace of them. Any other type is skipped."""

    tools: list[ResponsesFunction] = Field([], fail_fast=True)


class ChosenTool(Fields):
    type: str = Field(max_length=100)
    name: str = ""


class ResponsesToolChoice(ChosenTool):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field([], fail_fast=True)


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is always enforced.")


class TextOptions(Fields):
    format: TextFormat = Field(default_factory=lambda: TextFormat.model_validate({}))


class ReasoningOptions(Fields):
    effort: str | None = Field(None, max_length=100)


_Items = Annotated[list[InputItem], Field(fail_fast=True)]
_Mode = Literal["auto", "required", "none"]
_Choice = Annotated[ResponsesToolChoice, shorthand(lambda mode: {"type": mode}, _Mode | ResponsesToolChoice)]


class CacheOptions(Fields):
    prewarm: bool = Field(False, description="Only reads the prompt into the cache.")


class ResponsesBody(GenerationBody):
    unsupported_fields: ClassVar[dict[str, tuple[Any, ...]]] = GenerationBody.unsupported_fields | {
        "background": (),
        "conversation": (),
        "prompt": (),
        "context_management": (),
        "top_logprobs": (),
        "truncation": ("disabled",),
    }

    input: Annotated[_Items, shorthand(lambda text: [{"role": "user", "content": text}], str | _Items)] = Field([])
    instructions: str | None = Field(None, description="A system message for this response alone.")
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = Field({}, max_length=16)
    include: list[str] = Field([], fail_fast=True)
    max_output_tokens: int | None = Field(None, ge=1, description="Clamped to the room that the prompt leaves.")
    prompt_cache_options: CacheOptions = Field(default_factory=lambda: CacheOptions(prewarm=False))
    n: int = Field(1, ge=1, le=1)
    tools: list[ResponsesTool] = Field([], fail_fast=True)
    tool_choice: _Choice = Field(default_factory=lambda: ResponsesToolChoice.model_validate({"type": "auto"}))
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=lambda: ReasoningOptions(effort=None))
    chat_template_kwargs: dict[str, Any] = Field({})

    def history(self, store: ResponseStore) -> list[Message]:
        """The earlier conversation and the input, without the instructions, which no later response inherits."""
        earlier = []
        if self.previous_response_id:
            stored = store.get(self.previous_response_id, "previous_response_id")
            earlier = msgspec.json.decode(stored.history, type=list[Message])
        return earlier + to_messages([_resolved(item, store) for item in self.input])

    def functions(self) -> list[tuple[str, str, ResponsesFunction]]:
        """Each function, after the name that the model knows it by and its namespace."""
        found = []
        for tool in self.tools:
            namespace, members = (tool.name, tool.tools) if tool.type == "namespace" else ("", [tool])
            found += [
                (_qualified(namespace, each.name), namespace, each) for each in members if each.type == "function"
            ]
        return found

    def to_request(self, history: list[Message]) -> GenerationRequest:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "'message.output_text.logprobs' in 'include'")
        messages = [Message("system", self.instructions), *history] if self.instructions else history
        if not messages:
            raise ApiError(400, "'input' is required.", "input", "missing_required_parameter")
        tools, choice = self._tools()
        conversation = Conversation(
            messages,
            tools=tools,
            tool_choice=choice,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        most = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens or self.max_tokens or None
        request = self._request(prompts=[conversation], prompt_param="input", max_tokens=most)
        return replace(request, output_format=self._output_format() or request.output_format)

    def _tools(self) -> tuple[tuple[Tool, ...], ToolChoice]:
        functions, chosen = self.functions(), self.tool_choice
        choice = ToolChoice(parallel=self.parallel_tool_calls)
        match chosen.type:
            case "auto" | "required" | "none" as mode:
                choice = replace(choice, mode=mode)
            case "function":
                name = next((name for name, _, each in functions if each.name == chosen.name), chosen.name)
                choice = replace(choice, mode="required", name=name)
            case "allowed_tools":
                allowed = {each.name for each in chosen.tools}
                functions = [entry for entry in functions if entry[2].name in allowed]
                choice = replace(choice, mode=chosen.mode, narrowed=True)
            case other:
                raise unsupported("tool_choice", f"A 'tool_choice' of {other!r}")
        return tuple(Tool(name, each.description, each.parameters, each.strict) for name, _, each in functions), choice

    def _output_format(self) -> OutputFormat | None:
        wanted = self.text.format
        if wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return OutputFormat("json", {"type": "object"}, "text.format")
        if wanted.json_schema is None:
            raise ApiError(400, "'text.format.schema' is required.", "text.format.schema", "missing_required_parameter")
        return OutputFormat("json", wanted.json_schema, "text.format.schema")
