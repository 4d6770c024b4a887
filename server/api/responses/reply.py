"""The reply of OpenAI's Responses protocol, and its events."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from server.api.completion_writer import CachedTokens, ReasoningTokens

Status = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: tuple[()] = ()
    logprobs: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: tuple[()] = ()


class FunctionCallItem(Struct, tag="function_call"):
    id: str
    status: Status
    call_id: str
    arguments: str
    name: str
    namespace: str | UnsetType = UNSET


Item = ReasoningItem | MessageItem | FunctionCallItem


class InputTokens(CachedTokens):
    cache_write_tokens: Literal[0] = 0


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokens
    output_tokens_details: ReasoningTokens


class ResponseError(Struct, tag_field="code", tag="server_error"):
    message: str


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class Response(Struct, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    temperature: float
    top_p: float
    store: Annotated[bool, Meta(description="Once the response has ended: whether it really was stored.")]
    instructions: str | None
    previous_response_id: str | None
    metadata: dict[str, str]
    max_output_tokens: int | None
    tools: Annotated[list[dict[str, Any]], Meta(description="Those of the request that were not skipped.")]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, str | None]
    truncation: Literal["disabled"] = "disabled"
    status: Literal[Status, "failed"] = "in_progress"
    completed_at: int | None = None
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    output: tuple[Item, ...] = ()
    usage: Annotated[ResponseUsage | UnsetType, Meta(description="Absent until the response has ended.")] = UNSET


class DeletedResponse(Struct, tag_field="object", tag="response"):
    id: str
    deleted: Literal[True] = True


class ResponseEvent(Struct, kw_only=True):
    sequence_number: int = 0  # set as the event is sent


class StatusEvent(ResponseEvent):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: Response


class ItemEvent(ResponseEvent):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: Item


class _InItem(ResponseEvent):
    type: str
    item_id: str
    output_index: int


class PartEvent(_InItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputText | ReasoningText
    content_index: int = 0


class TextDeltaEvent(_InItem):
    type: Literal["response.output_text.delta", "response.reasoning_text.delta"]
    delta: str
    content_index: int = 0
    logprobs: tuple[()] | UnsetType = UNSET


class TextDoneEvent(_InItem):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str
    content_index: int = 0
    logprobs: tuple[()] | UnsetType = UNSET


class ArgumentsDeltaEvent(_InItem):
    type: Literal["response.function_call_arguments.delta"]
    delta: str


class ArgumentsDoneEvent(_InItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


Event = StatusEvent | ItemEvent | _InItem
