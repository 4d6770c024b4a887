"""The reply of Anthropic's Messages protocol, whole or as events."""

import json
import uuid
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import pydantic_core

from server.api.block_writer import Block, BlockWriter, Event
from server.errors import ApiError
from server.http.error_reply import messages_error
from server.http.reply import encode_json
from server.inference.generation import Generation
from server.text.delta import Delta

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # some clients drop a thinking block whose signature is empty; none is ever checked here


class MessageWriter(BlockWriter):
    def __init__(self, generation: Generation, shows_thinking: bool) -> None:
        super().__init__()
        self._generation = generation
        self._shows_thinking = shows_thinking
        self._envelope = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": generation.model_name,
        }

    async def whole(self, choices: list[Delta]) -> AsyncIterator[bytes]:
        self._advance(choices[0])
        content = [_content(block) for block in self._blocks]
        yield encode_json(self._envelope | {"content": content, "usage": self._usage()} | self._stop())

    async def ending(self) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self._encode([last, {"type": "message_stop"}])

    async def failure(self, error: ApiError) -> bytes:
        return self._encode([messages_error(error)])

    def _advance(self, delta: Delta) -> list[Event]:
        """Some models think even when told not to, and a caller who did not ask expects the text in the first block."""
        return super()._advance(replace(delta, reasoning="") if delta.reasoning and not self._shows_thinking else delta)

    def _started(self) -> list[Event]:
        blank: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": self._envelope | blank}]

    def _opened(self, block: Block) -> list[Event]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grown(self, block: Block, piece: str) -> list[Event]:
        if block.kind == "call":  # the SDKs throw on broken JSON, so the input is sent once it is known to be sound
            return []
        name = "text" if block.kind == "text" else "thinking"
        return [_delta(block, {"type": f"{name}_delta", name: piece})]

    def _closed(self, block: Block) -> list[Event]:
        events = []
        if block.kind == "call":
            text = json.dumps(_input(block), ensure_ascii=False)
            events.append(_delta(block, {"type": "input_json_delta", "partial_json": text}))
        elif block.kind == "reasoning":
            events.append(_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}))
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _stop(self) -> dict[str, Any]:
        assert self._last and self._last.finish
        matched = self._last.stop_string if self._last.finish == "stop" else None
        return {
            "stop_reason": "stop_sequence" if matched else _STOP_REASONS[self._last.finish],
            "stop_sequence": matched,
        }

    def _usage(self) -> dict[str, int]:
        """In this protocol, the three kinds of input tokens add up to the prompt."""
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _delta(block: Block, delta: dict[str, str]) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _input(block: Block) -> dict[str, Any]:
    """Has to be an object: the finished members of a call that was cut off, and nothing of a broken one."""
    try:
        value = pydantic_core.from_json(block.text, allow_inf_nan=False, allow_partial=block.cut_off)
        json.dumps(value, allow_nan=False)  # 1e999 is read as infinity
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
