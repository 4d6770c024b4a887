"""The request of Anthropic's Messages protocol."""

import json
import re
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from server.api.content import Content, text_of
from server.api.fields import CallerFields, Fields, SamplingFields, shorthand
from server.api.generation_body import Stops
from server.errors import unsupported
from server.inference.request import GenerationRequest
from server.text.conversation import Conversation, Message, OutputFormat, Tool, ToolCall, ToolChoice

# Some clients open the system prompt with this line. It changes on each request, and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _is_skipped(kind: object) -> bool:
    """Blocks that only Anthropic's own servers can read: hidden thinking, and the work of their hosted tools."""
    return isinstance(kind, str) and (kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")))


class InputBlock(Fields):
    """Text, thinking, a tool's use or its result."""

    type: str = Field("text", max_length=100, examples=["text", "thinking", "tool_use", "tool_result"])
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field({})
    tool_use_id: str = ""
    content: Content = None
    is_error: bool = False
    status: Any = Field(None, description="Of a tool's result: failed means the same as is_error.")

    @model_validator(mode="before")
    @classmethod
    def _skip(cls, data: Any) -> Any:
        return {"type": data["type"]} if isinstance(data, dict) and _is_skipped(data.get("type")) else data


_Blocks = Annotated[list[InputBlock], Field(fail_fast=True)]


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, shorthand(lambda text: [{"text": text}], str | _Blocks)]


def _turn(role: str, blocks: list[tuple[str, InputBlock]]) -> list[Message]:
    """Each block comes with its place in the request. The results of tools precede the user's own words."""
    texts, thoughts, calls, results = [], [], [], []
    for param, block in blocks:
        match block.type, role:
            case "text", _:
                texts.append(block.text)
            case "thinking", "assistant":
                thoughts.append(block.thinking)
            case "tool_use", "assistant":
                calls.append(ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False)))
            case "tool_result", "user":
                text = text_of(block.content, f"{param}.content")
                failed = block.is_error or block.status == "failed"
                results.append(Message("tool", "Error: " * failed + text, tool_call_id=block.tool_use_id))
            case kind, _ if not _is_skipped(kind):
                raise unsupported(param, f"Content of type {kind!r} in a message of the {role}")
    if results and not texts:
        return results
    return [*results, Message(role, "\n".join(texts), reasoning="\n".join(thoughts), tool_calls=tuple(calls))]


class MessagesTool(Fields):
    type: str = Field("custom", description="A tool of any other type is skipped.")
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def to_choice(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, None, parallel)
        return ToolChoice("required", self.name if self.type == "tool" else None, parallel)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class SchemaFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = Field(default=None, max_length=100)
    format: SchemaFormat | None = None


class CountTokensBody(Fields):
    model: str | None = None
    messages: list[InputMessage] = Field(min_length=1, fail_fast=True)
    system: Content = None
    tools: list[MessagesTool] = Field([], fail_fast=True)
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: SchemaFormat | None = Field(None, description="The older name of output_config.format.")
    chat_template_kwargs: dict[str, Any] = Field({})

    @property
    def thinks(self) -> bool:
        return bool(self.chat_template_kwargs.get("enable_thinking", self.thinking.type != "disabled"))

    def to_conversation(self) -> Conversation:
        system = _BILLING_HEADER.sub("", text_of(self.system, "system"))
        messages = [Message("system", system)] if system else []
        for role, group in groupby(enumerate(self.messages), lambda pair: pair[1].role):  # neighbours are one turn
            blocks = [
                (f"messages[{place}].content[{inner}]", block)
                for place, message in group
                for inner, block in enumerate(message.content)
            ]
            messages += _turn(role, blocks)
        if len(messages) > 1 and messages[-1] == Message("assistant", ""):
            del messages[-1]
        prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        offered = [tool for tool in self.tools if tool.type == "custom"]
        return Conversation(
            messages,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            tools=tuple(Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in offered),
            tool_choice=self.tool_choice.to_choice(),
            template_kwargs={"enable_thinking": self.thinks} | self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort,
        )


class MessagesBody(CountTokensBody, SamplingFields, CallerFields):
    max_tokens: int | None = Field(None, ge=0, description="Clamped to the room left. 0 only caches the prompt.")
    stop_sequences: Stops = Field([])
    stream: bool = False

    def to_request(self) -> GenerationRequest:
        wanted = self.output_config.format or self.output_format
        return GenerationRequest(
            model=self.model,
            prompts=[self.to_conversation()],
            prompt_param="messages",
            sampling=self.given_rules(),
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences)),
            output_format=OutputFormat("json", wanted.json_schema, "output_config.format.schema") if wanted else None,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )
