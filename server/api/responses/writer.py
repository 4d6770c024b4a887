"""Words the reply of OpenAI's Responses protocol, whole or as events, and stores it."""

import itertools
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from server.api.block_writer import NAMED_EVENT, Block, BlockWriter
from server.api.completion_writer import ReasoningTokens
from server.api.responses import reply
from server.api.responses.body import InputItem, ResponsesBody, item_id, to_messages
from server.api.responses.reply import Event
from server.errors import ApiError
from server.http.reply import encode_json
from server.inference.generation import Generation
from server.inference.response_store import ResponseStore, Stored
from server.text.conversation import Message
from server.text.delta import Delta

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_OPENING: Final = ("response.created", "response.in_progress")


class ResponseWriter(BlockWriter[Event]):
    def __init__(
        self, generation: Generation, body: ResponsesBody, history: list[Message], store: ResponseStore
    ) -> None:
        super().__init__()
        self._generation = generation
        self._history = history
        self._store = store
        self._id = f"resp_{uuid.uuid4().hex}"
        self._numbers = itertools.count()
        self._namespaced = {name: (f.name, space) for name, space, f in body.functions() if space}
        sampling, now = generation.jobs[0].sampling, int(time.time())
        self._response = reply.Response(
            self._id, now, generation.model_name, sampling.temperature, sampling.top_p, **_echo(body)
        )

    async def whole(self, choices: list[Delta]) -> AsyncIterator[bytes]:
        self._advance(choices[0])
        yield encode_json(await self._conclude(self._outcome()))

    async def ending(self) -> bytes:
        response = await self._conclude(self._outcome())
        cut_off = response.status == "incomplete"
        return self._encode([reply.StatusEvent("response.incomplete" if cut_off else "response.completed", response)])

    async def failure(self, error: ApiError) -> bytes:
        """An item that was under way gets no `done` events: a client must not act on half a call."""
        events = [] if self._last else self._started()
        if self._current:
            self._current.cut_off = True
        failed = replace(self._response, status="failed", error=reply.ResponseError(error.message))
        return self._encode([*events, reply.StatusEvent("response.failed", await self._conclude(failed))])

    def _started(self) -> list[Event]:
        return [reply.StatusEvent(name, self._response) for name in _OPENING]

    def _opened(self, block: Block) -> list[Event]:
        added = reply.ItemEvent("response.output_item.added", block.index, self._item(block, ended=False))
        if block.kind == "call":
            return [added]
        return [added, reply.PartEvent("response.content_part.added", added.item.id, block.index, _part(block))]

    def _grown(self, block: Block, piece: str) -> list[Event]:
        growth = self._item_id(block), block.index, piece
        if block.kind == "text":
            return [reply.TextDeltaEvent("response.output_text.delta", *growth, logprobs=())]
        if block.kind == "reasoning":
            return [reply.TextDeltaEvent("response.reasoning_text.delta", *growth)]
        return [reply.ArgumentsDeltaEvent("response.function_call_arguments.delta", *growth)]

    def _closed(self, block: Block) -> list[Event]:
        item = self._item(block)
        place, done = (item.id, block.index), reply.ItemEvent("response.output_item.done", block.index, item)
        if isinstance(item, reply.FunctionCallItem):
            call = item.name, item.arguments
            return [reply.ArgumentsDoneEvent("response.function_call_arguments.done", *place, *call), done]
        if block.kind == "text":
            text = reply.TextDoneEvent("response.output_text.done", *place, block.text, logprobs=())
        else:
            text = reply.TextDoneEvent("response.reasoning_text.done", *place, block.text)
        return [text, reply.PartEvent("response.content_part.done", *place, _part(block)), done]

    def _encode(self, events: list[Event]) -> bytes:
        for event in events:
            event.sequence_number = next(self._numbers)
        return b"".join([NAMED_EVENT % (event.type.encode(), encode_json(event)) for event in events])

    def _item_id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._id, block.index)

    def _item(self, block: Block, ended: bool = True) -> reply.Item:
        status: reply.Status = "incomplete" if block.cut_off else "completed" if ended else "in_progress"
        if block.kind == "call":
            name, namespace = self._namespaced.get(block.name) or (block.name, msgspec.UNSET)
            return reply.FunctionCallItem(self._item_id(block), status, block.call_id, block.text, name, namespace)
        shape = reply.MessageItem if block.kind == "text" else reply.ReasoningItem
        content: list[Any] = [_part(block)] if ended else []
        return shape(self._item_id(block), status, content)

    def _outcome(self) -> reply.Response:
        if self._last and self._last.finish == "length":
            return replace(self._response, status="incomplete", incomplete_details=reply.IncompleteDetails())
        return replace(self._response, status="completed", completed_at=int(time.time()))

    async def _conclude(self, response: reply.Response) -> reply.Response:
        """Stores the response before the client hears of its end, so that the next turn always finds it."""
        used = self._generation.usage
        counts = used.prompt_tokens, used.completion_tokens, used.prompt_tokens + used.completion_tokens
        details = reply.InputTokens(used.cached_tokens), ReasoningTokens(used.reasoning_tokens)
        response.usage, response.output = reply.ResponseUsage(*counts, *details), tuple(map(self._item, self._blocks))
        if response.store:
            turn = to_messages([InputItem.model_validate(item) for item in msgspec.to_builtins(response.output)])
            history = self._history + (turn or [Message("assistant", "")])  # some templates insist that turns alternate
            entry = Stored(encode_json(response), encode_json(history))
            response.store = await self._store.consult(lambda store: store.put(self._id, entry))
        return response


def _part(block: Block) -> reply.OutputText | reply.ReasoningText:
    return reply.ReasoningText(block.text) if block.kind == "reasoning" else reply.OutputText(block.text)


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
    }
