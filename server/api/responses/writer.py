"""The reply of OpenAI's Responses protocol, whole or as events, and its place in the store."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from server.api.block_writer import Block, BlockWriter, Event
from server.api.responses.body import InputItem, ResponsesBody, item_id, to_messages
from server.errors import ApiError
from server.http.reply import encode_json
from server.inference.generation import Generation
from server.inference.response_store import ResponseStore, Stored
from server.text.conversation import Message
from server.text.delta import Delta

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter(BlockWriter):
    def __init__(
        self, generation: Generation, body: ResponsesBody, history: list[Message], store: ResponseStore
    ) -> None:
        super().__init__()
        self._generation = generation
        self._history = history
        self._store = store
        self._id = f"resp_{uuid.uuid4().hex}"
        self._numbers = itertools.count()
        self._namespaced = {name: {"namespace": space, "name": f.name} for name, space, f in body.functions() if space}
        sampling = generation.jobs[0].sampling
        self._response: dict[str, Any] = _echo(body) | {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model_name,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "status": "in_progress",
            "completed_at": None,
            "error": None,
            "incomplete_details": None,
            "output": [],
        }

    async def whole(self, choices: list[Delta]) -> AsyncIterator[bytes]:
        self._advance(choices[0])
        yield encode_json(await self._conclude(self._outcome()))

    async def ending(self) -> bytes:
        response = await self._conclude(self._outcome())
        return self._encode([self._event(response["status"], response=response)])

    async def failure(self, error: ApiError) -> bytes:
        """An item that was under way gets no `done` events: a client must not act on half a call."""
        events = [] if self._last else self._started()
        if self._current:
            self._current.cut_off = True
        problem = {"code": "server_error", "message": error.message}
        response = await self._conclude({"status": "failed", "error": problem})
        return self._encode([*events, self._event("failed", response=response)])

    def _started(self) -> list[Event]:
        return [self._event(name, response=self._response) for name in ("created", "in_progress")]

    def _opened(self, block: Block) -> list[Event]:
        events = [self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))]
        if block.kind != "call":
            events.append(self._event("content_part.added", **self._place(block), part=_part(block)))
        return events

    def _grown(self, block: Block, piece: str) -> list[Event]:
        extra: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        return [self._event(f"{_EVENT_STEMS[block.kind]}.delta", **self._place(block), delta=piece, **extra)]

    def _closed(self, block: Block) -> list[Event]:
        done, place, item = f"{_EVENT_STEMS[block.kind]}.done", self._place(block), self._ended_item(block)
        if block.kind == "call":
            events = [self._event(done, **place, name=item["name"], arguments=block.text)]
        else:
            extra: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
            events = [
                self._event(done, **place, text=block.text, **extra),
                self._event("content_part.done", **place, part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": item_id(_ID_PREFIXES[block.kind], self._id, block.index), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _ended_item(self, block: Block) -> dict[str, Any]:
        return self._item(block, "incomplete" if block.cut_off else "completed")

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item: dict[str, Any] = {"id": self._place(block)["item_id"], "status": status}
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | self._namespaced.get(block.name, {})
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _outcome(self) -> dict[str, Any]:
        if self._last and self._last.finish == "length":
            return {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {"status": "completed", "completed_at": int(time.time())}

    async def _conclude(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """Stores the response before the client hears of its end, so that the next turn always finds it."""
        usage, output = self._generation.usage, [self._ended_item(block) for block in self._blocks]
        response = self._response | outcome | {"output": output}
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if response["store"]:
            turn = to_messages([InputItem.model_validate(item) for item in output])
            history = self._history + (turn or [Message("assistant", "")])  # some templates insist that turns alternate
            entry = Stored(encode_json(response), encode_json(history))
            response["store"] = await self._store.consult(lambda store: store.put(self._id, entry))
        return response


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _echo(body: ResponsesBody) -> dict[str, Any]:
    """What a response repeats of its request. Skipped tools are left out, since the model never saw them."""
    chosen = body.tool_choice
    choice_fields = {"function": {"type", "name"}, "allowed_tools": {"type", "mode", "tools"}}.get(chosen.type)
    unwanted = {"function": {"tools"}, "namespace": {"parameters", "strict"}}
    copied = {"instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "parallel_tool_calls"}
    return body.model_dump(include=copied) | {
        "tools": [tool.model_dump(exclude=unwanted[tool.type]) for tool in body.tools if tool.type in unwanted],
        "tool_choice": chosen.model_dump(include=choice_fields) if choice_fields else chosen.type,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "truncation": "disabled",
    }
