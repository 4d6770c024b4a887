"""The replies and events of Responses and Messages, for the document. The tests hold real ones to them."""

from typing import Any, Literal

from pydantic import BaseModel, Field, RootModel

from server.api.openapi.shapes import CachedTokens, ReasoningTokens


class OutputText(BaseModel):
    type: Literal["output_text"]
    text: str
    annotations: list[Any] = Field(max_length=0)
    logprobs: list[Any] = Field(max_length=0)


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"]
    text: str


class _Item(BaseModel):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[Any] = Field(max_length=0)
    content: list[ReasoningText]


class FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class InputTokens(CachedTokens):
    cache_write_tokens: Literal[0]


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ResponseError(BaseModel):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"]


class Response(BaseModel):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[ReasoningItem | MessageItem | FunctionCallItem]
    usage: ResponseUsage | None = Field(None, description="Absent until the response has ended.")
    store: bool = Field(description="Once the response has ended: whether it really was stored.")
    instructions: str | None
    previous_response_id: str | None
    metadata: dict[str, str]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: list[dict[str, Any]] = Field(description="Those of the request that were not skipped.")
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, str | None]
    truncation: Literal["disabled"]


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class _Numbered(BaseModel):
    sequence_number: int


class StatusEvent(_Numbered):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: Response


class ItemEvent(_Numbered):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: ReasoningItem | MessageItem | FunctionCallItem


class _InItem(_Numbered):
    item_id: str
    output_index: int


class PartEvent(_InItem):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputText | ReasoningText


class _InPart(_InItem):
    content_index: int
    logprobs: list[Any] = Field([], max_length=0)


class TextDeltaEvent(_InPart):
    type: Literal["response.output_text.delta", "response.reasoning_text.delta"]
    delta: str


class TextDoneEvent(_InPart):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    text: str


class ArgumentsDeltaEvent(_InItem):
    type: Literal["response.function_call_arguments.delta"]
    delta: str


class ArgumentsDoneEvent(_InItem):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class ResponseEvent(
    RootModel[
        StatusEvent | ItemEvent | PartEvent | TextDeltaEvent | TextDoneEvent | ArgumentsDeltaEvent | ArgumentsDoneEvent
    ]
):
    pass


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Those of the prompt that did not come from the cache.")
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int


class Stop(BaseModel):
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None
    stop_sequence: str | None


class Message(Stop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ThinkingBlock | TextBlock | ToolUseBlock]
    usage: MessageUsage


class MessageStart(BaseModel):
    type: Literal["message_start"]
    message: Message


class BlockStart(BaseModel):
    type: Literal["content_block_start"]
    index: int
    content_block: ThinkingBlock | TextBlock | ToolUseBlock


class BlockGrowth(BaseModel):
    """Holds the one field that its type names."""

    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""


class BlockDelta(BaseModel):
    type: Literal["content_block_delta"]
    index: int
    delta: BlockGrowth


class BlockStop(BaseModel):
    type: Literal["content_block_stop"]
    index: int


class MessageDelta(BaseModel):
    type: Literal["message_delta"]
    delta: Stop
    usage: MessageUsage


class MessageStop(BaseModel):
    type: Literal["message_stop"]


class MessageEvent(RootModel[MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | MessageStop]):
    pass


class TokenCount(BaseModel):
    input_tokens: int


class MessagesErrorDetail(BaseModel):
    type: Literal[
        "invalid_request_error",
        "authentication_error",
        "permission_error",
        "not_found_error",
        "request_too_large",
        "rate_limit_error",
        "api_error",
    ]
    message: str


class MessagesError(BaseModel):
    type: Literal["error"]
    error: MessagesErrorDetail
