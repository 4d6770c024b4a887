"""The reply of Anthropic's Messages protocol, whole or as events."""

import json
import uuid
from typing import Annotated, Any, Literal

import pydantic_core
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

from server.api.block_writer import BlockWriter, ReplyBlock
from server.errors import ApiError
from server.http.error_reply import messages_error
from server.inference.generation import Generation
from server.text.delta import Delta

_StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
_STOP_REASONS: dict[str, _StopReason] = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty; none is ever checked here


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(Struct):
    input_tokens: Annotated[int, Meta(description="Those of the prompt that did not come from the cache.")]
    cache_read_input_tokens: int
    output_tokens: int
    cache_creation_input_tokens: Literal[0] = 0


class Stop(Struct, kw_only=True):
    stop_reason: _StopReason | None = None
    stop_sequence: str | None = None


class Message(Stop, tag="message"):
    id: str
    model: str
    content: list[ThinkingBlock | TextBlock | ToolUseBlock]
    usage: MessageUsage
    role: Literal["assistant"] = "assistant"


class MessageEvent(Struct):
    pass


class MessageStart(MessageEvent, tag="message_start"):
    message: Message


class BlockStart(MessageEvent, tag="content_block_start"):
    index: int
    content_block: ThinkingBlock | TextBlock | ToolUseBlock


class BlockGrowth(Struct):
    """Holds the one field that its type names."""

    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: str | UnsetType = UNSET
    thinking: str | UnsetType = UNSET
    signature: str | UnsetType = UNSET
    partial_json: str | UnsetType = UNSET


class BlockDelta(MessageEvent, tag="content_block_delta"):
    index: int
    delta: BlockGrowth


class BlockStop(MessageEvent, tag="content_block_stop"):
    index: int


class MessageDelta(MessageEvent, tag="message_delta"):
    delta: Stop
    usage: MessageUsage


class MessageStop(MessageEvent, tag="message_stop"):
    pass


class MessageWriter(BlockWriter[Struct]):
    def __init__(self, generation: Generation, shows_thinking: bool) -> None:
        """Some models think even when told not to, and a caller who did not ask expects the text in the first block."""
        super().__init__(shows_thinking)
        self._generation = generation

    async def whole(self, choices: list[Delta]) -> Message:
        self.events(choices[0])
        return self._message(self._stop())

    async def ending(self) -> list[Struct]:
        return [MessageDelta(self._stop(), self._usage()), MessageStop()]

    async def failure(self, error: ApiError) -> list[Struct]:
        return [messages_error(error)]

    def _started(self) -> list[Struct]:
        return [MessageStart(self._message(Stop()))]

    def _opened(self, block: ReplyBlock) -> list[Struct]:
        return [BlockStart(block.index, _content(block, signature=""))]

    def _grown(self, block: ReplyBlock, piece: str) -> list[Struct]:
        if block.kind == "call":  # the SDKs throw on broken JSON, so the input is sent once it is known to be sound
            return []
        if block.kind == "reasoning":
            return [BlockDelta(block.index, BlockGrowth("thinking_delta", thinking=piece))]
        return [BlockDelta(block.index, BlockGrowth("text_delta", piece))]

    def _closed(self, block: ReplyBlock) -> list[Struct]:
        events = []
        if block.kind == "call":
            text = json.dumps(_input(block), ensure_ascii=False)
            events.append(BlockDelta(block.index, BlockGrowth("input_json_delta", partial_json=text)))
        elif block.kind == "reasoning":
            events.append(BlockDelta(block.index, BlockGrowth("signature_delta", signature=_SIGNATURE)))
        return [*events, BlockStop(block.index)]

    def _message(self, stop: Stop) -> Message:
        content = [_content(block, _SIGNATURE) for block in self._blocks]
        return Message(f"msg_{uuid.uuid4().hex}", self._generation.model_name, content, self._usage(), **asdict(stop))

    def _stop(self) -> Stop:
        assert self._last and self._last.finish
        matched = self._last.stop_string if self._last.finish == "stop" else None
        return Stop(stop_reason="stop_sequence" if matched else _STOP_REASONS[self._last.finish], stop_sequence=matched)

    def _usage(self) -> MessageUsage:
        """In this protocol, the three kinds of input tokens add up to the prompt."""
        usage = self._generation.usage
        return MessageUsage(usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens)


def _content(block: ReplyBlock, signature: str) -> ThinkingBlock | TextBlock | ToolUseBlock:
    if block.kind == "call":
        return ToolUseBlock(block.call_id, block.name, _input(block))
    return ThinkingBlock(block.text, signature) if block.kind == "reasoning" else TextBlock(block.text)


def _input(block: ReplyBlock) -> dict[str, Any]:
    """Has to be an object: the finished members of a call that was cut off, and nothing of a broken one."""
    try:
        value = pydantic_core.from_json(block.text, allow_inf_nan=False, allow_partial=block.cut_off)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
