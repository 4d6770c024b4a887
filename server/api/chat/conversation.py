"""The fields of a chat completion that make up its prompt: messages, tools and the template's options."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from server.api.content import Content, text_of
from server.api.fields import Fields, shorthand
from server.errors import ApiError, unsupported
from server.text.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from server.text.formats.arguments import dump


def _as_text(arguments: Any) -> Any:
    return dump(arguments) if isinstance(arguments, dict) else arguments


class CalledFunction(Fields):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | dict[str, Any])] = ""


class ChatToolCall(Fields):
    id: str = ""
    function: CalledFunction


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = Field("", description="Another name for reasoning.")
    tool_calls: list[ChatToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""
    function_call: Any = Field(None, description="Not supported.")
    audio: Any = Field(None, description="Not supported.")

    def to_message(self, param: str) -> Message:
        for name in ("function_call", "audio"):
            if getattr(self, name):
                raise unsupported(f"{param}.{name}")
        text = text_of(self.content, f"{param}.content")
        if self.role == "assistant":
            calls = tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls)
            return Message(self.role, text, self.name, self.reasoning or self.reasoning_content, calls)
        if self.content is None:
            raise ApiError(400, f"'{param}.content' is required.", f"{param}.content")
        if self.tool_calls:
            raise ApiError(400, "Only an assistant's message can hold 'tool_calls'.", f"{param}.tool_calls")
        role = "system" if self.role == "developer" else self.role
        return Message(role, text, self.name, tool_call_id=self.tool_call_id)


class Function(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(fail_fast=True)


class ChatToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


_Modes = Literal["none", "auto", "required"]
_Choice = Annotated[ChatToolChoice, shorthand(lambda mode: {"type": mode}, _Modes | ChatToolChoice)]


class ConversationFields(Fields):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    tools: list[ChatTool] = Field([], fail_fast=True)
    tool_choice: _Choice = Field(default_factory=lambda: ChatToolChoice(type="auto"))
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the template, such as enable_thinking.")
    reasoning_effort: str | None = Field(None, description="Reaches the template. 'none' turns thinking off.")
    add_generation_prompt: bool = True
    continue_final_message: bool = Field(False, description="Goes on with the last message instead of answering it.")

    def to_conversation(self) -> Conversation:
        functions, choice = self._chosen()
        return Conversation(
            [message.to_message(f"messages[{position}]") for position, message in enumerate(self.messages)],
            self.add_generation_prompt and not self.continue_final_message,
            self.continue_final_message,
            tuple(Tool(each.name, each.description, each.parameters, each.strict) for each in functions),
            choice,
            self.chat_template_kwargs,
            self.reasoning_effort,
        )

    def _chosen(self) -> tuple[list[Function], ToolChoice]:
        given, parallel = self.tool_choice, self.parallel_tool_calls
        functions = [tool.function for tool in self.tools]
        if given.type == "none" or given.type == "auto" or given.type == "required":
            return functions, ToolChoice(given.type, parallel=parallel)
        if given.type == "function" and given.function:
            return functions, ToolChoice("required", given.function.name)
        if given.type == "allowed_tools" and (allowed := given.allowed_tools):
            names = {tool.function.name for tool in allowed.tools}
            choice = ToolChoice(allowed.mode, parallel=parallel, narrowed=True)
            return [each for each in functions if each.name in names], choice
        raise ApiError(400, f"'tool_choice.{given.type}' is required.", f"tool_choice.{given.type}")
