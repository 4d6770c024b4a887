"""Words the reply of OpenAI's Responses protocol, whole or as events, and stores it."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, cast

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from server.api.block_writer import BlockWriter, ReplyBlock
from server.api.completion_writer import ReasoningTokens
from server.api.responses import reply
from server.api.responses.body import ResponsesBody
from server.api.responses.echo import new_response
from server.api.responses.history import History
from server.api.responses.reply import Event
from server.api.responses.stored import as_listed, item_id
from server.api.responses.text_tokens import TextTokens
from server.api.responses.tools import TOOL_SEARCH
from server.api.token_details import ChosenToken, TokenWording
from server.background import in_thread
from server.errors import ApiError
from server.inference.generation import Generation
from server.inference.reply import EndOfStream
from server.inference.response_store import ResponseStore, StoredResponse
from server.jobs.background_responses import BackgroundResponse
from server.text.delta import Delta
from server.text.formats.arguments import read_literal

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", TOOL_SEARCH: "tsc"}


@dataclass(frozen=True)
class Exchange:
    """One request for a response."""

    body: ResponsesBody
    history: History
    store: ResponseStore
    is_open: bool = False  # where Open Responses and OpenAI disagree, the caller wants the first
    job: BackgroundResponse | None = None  # where this is the run of a background response


class ResponseWriter(BlockWriter[Event]):
    def __init__(self, generation: Generation, exchange: Exchange) -> None:
        super().__init__(exchange.body.shows_thinking)
        self._generation, self._exchange = generation, exchange
        self._response = new_response(generation, exchange.body, exchange.is_open)
        self._offers = exchange.body.offers(exchange.history)
        self._numbers = itertools.count(exchange.job.next_number if exchange.job else 0)
        if job := exchange.job:
            self._response.id, self._response.created_at = job.id, job.response["created_at"]
            self._response.previous_response_id = job.response["previous_response_id"]
            job.response = msgspec.to_builtins(self._response)
        self._reasoning = "response.reasoning" if exchange.is_open else "response.reasoning_text"
        self._tokens = None if generation.request.logprobs is None else TextTokens(generation.tokenizer)
        self._logprobs: defaultdict[int, list[ChosenToken]] = defaultdict(list)  # by block

    async def whole(self, choices: list[Delta]) -> Struct:
        if self._tokens:
            await in_thread(self._advance, choices[0])
        else:
            self._advance(choices[0])
        return await self._conclude(self._outcome())

    def events(self, delta: Delta) -> list[Event]:
        return self._numbered(self._advance(delta))

    async def ending(self) -> list[Struct]:
        response = await self._conclude(self._outcome())
        cut_off = response.status == "incomplete"
        return self._last_events(
            [reply.StatusEvent("response.incomplete" if cut_off else "response.completed", response)]
        )

    async def failure(self, error: ApiError) -> list[Struct]:
        """An item that was under way gets no `done` events: a client must not act on half a call."""
        if (job := self._exchange.job) and (job.interrupted.is_set() or job.runs_again_after(error)):
            return []  # whoever interrupted it knows how it has ended, and one that has lost its model is run again
        events = [] if self._last else self._started()
        if self._current:
            self._current.cut_off = True
        failed = replace(self._response, status="failed", error=reply.ResponseError("server_error", error.message))
        return self._last_events([*events, reply.StatusEvent("response.failed", await self._conclude(failed))])

    def _advance(self, delta: Delta) -> list[Event]:
        if not self._exchange.body.generate:
            self._last = delta
            return self._started()
        if self._tokens:
            self._tokens.add(delta)
            self._tokens.take(delta.reasoning)
        return super().events(delta)

    def _started(self) -> list[Event]:
        in_progress = reply.StatusEvent("response.in_progress", self._response)
        if self._exchange.job:  # which was announced when it was queued
            return [in_progress]
        return [reply.StatusEvent("response.created", self._response), in_progress]

    def _opened(self, block: ReplyBlock) -> list[Event]:
        added = reply.ItemEvent("response.output_item.added", block.index, self._item(block, ended=False))
        if block.kind == "call":
            return [added]
        part = reply.ReasoningText("") if block.kind == "reasoning" else reply.OutputText("", [])
        return [added, reply.PartEvent("response.content_part.added", added.item.id, block.index, part)]

    def _grown(self, block: ReplyBlock, piece: str) -> list[Event]:
        growth, kind = (self._item_id(block), block.index, piece), self._kind(block)
        if kind == "text":
            wording = TokenWording(self._generation.tokenizer)
            logprobs = [wording.chosen(*each) for each in self._tokens.take(piece)] if self._tokens else []
            self._logprobs[block.index] += logprobs
            return [reply.TextDeltaEvent("response.output_text.delta", *growth, logprobs=logprobs)]
        if kind == "reasoning":
            return [reply.TextDeltaEvent(cast(Any, f"{self._reasoning}.delta"), *growth)]
        if kind == "custom":
            return [reply.CallDeltaEvent("response.custom_tool_call_input.delta", *growth)]
        return [reply.CallDeltaEvent("response.function_call_arguments.delta", *growth)] if kind == "function" else []

    def _closed(self, block: ReplyBlock) -> list[Event]:
        item = self._item(block)
        place, done = (item.id, block.index), reply.ItemEvent("response.output_item.done", block.index, item)
        match item:
            case reply.FunctionCallItem(name=name, arguments=arguments):
                return [
                    reply.ArgumentsDoneEvent("response.function_call_arguments.done", *place, name, arguments),
                    done,
                ]
            case reply.CustomCallItem():
                return [reply.InputDoneEvent("response.custom_tool_call_input.done", *place, item.input), done]
            case reply.MessageItem(content=[said]):
                text = reply.TextDoneEvent("response.output_text.done", *place, said.text, logprobs=said.logprobs)
                return [text, reply.PartEvent("response.content_part.done", *place, said), done]
            case reply.ReasoningItem(content=[thought]):
                text = reply.TextDoneEvent(cast(Any, f"{self._reasoning}.done"), *place, thought.text)
                return [text, reply.PartEvent("response.content_part.done", *place, thought), done]
        return [done]

    def _numbered(self, events: list[Event]) -> list[Event]:
        for event in events:
            event.sequence_number = next(self._numbers)
        return events

    def _last_events(self, events: list[Event]) -> list[Struct]:
        if self._exchange.is_open:
            return [*self._numbered(events), EndOfStream()]
        return [*self._numbered(events)]

    def _kind(self, block: ReplyBlock) -> str:
        if block.kind != "call":
            return block.kind
        return self._offers[block.name].tool.type if block.name in self._offers else "function"

    def _item_id(self, block: ReplyBlock) -> str:
        return item_id(_ID_PREFIXES[self._kind(block)], self._response.id, block.index)

    def _item(self, block: ReplyBlock, ended: bool = True) -> reply.Item:
        status: reply.Status = "incomplete" if block.cut_off else "completed" if ended else "in_progress"
        heading, kind, offer = (self._item_id(block), status), self._kind(block), self._offers.get(block.name)
        if kind == "text":
            return reply.MessageItem(*heading, [reply.OutputText(block.text, self._logprobs[block.index])] * ended)
        if kind == "reasoning":
            return reply.ReasoningItem(*heading, [reply.ReasoningText(block.text)] * ended)
        if kind == TOOL_SEARCH:
            arguments = read_literal(block.text)
            return reply.ToolSearchItem(*heading, block.call_id, arguments if isinstance(arguments, dict) else {})
        shape = reply.CustomCallItem if kind == "custom" else reply.FunctionCallItem
        name, namespace = (offer.tool.name, offer.namespace) if offer else (block.name, "")
        return shape(*heading, block.call_id, block.text, name, namespace or msgspec.UNSET)

    def _outcome(self) -> reply.Response:
        if self._last and self._last.finish == "length" and self._exchange.body.generate:
            return replace(self._response, status="incomplete", incomplete_details=reply.IncompleteDetails())
        return self._completed()

    def _completed(self) -> reply.Response:
        return replace(self._response, status="completed", completed_at=int(time.time()))

    def _inputs(self) -> list[dict[str, Any]]:
        """What a response that goes on from this one starts with."""
        return self._exchange.history.items

    async def _conclude(self, response: reply.Response) -> reply.Response:
        """Stores the response before the client hears of its end, so that the next turn always finds it."""
        response.usage, response.output = usage_of(self._generation), tuple(map(self._item, self._blocks))
        if response.store:
            items = as_listed(self._inputs(), response.id)
            entry = StoredResponse(msgspec.json.encode(response), msgspec.json.encode([*items, *response.output]))
            if job := self._exchange.job:
                job.outcome = entry  # it stores that with its events
            else:
                response.store = await self._exchange.store.consult(lambda store: store.put(response.id, entry))
        return response


def usage_of(generation: Generation) -> reply.ResponseUsage:
    used = generation.usage
    counts = used.prompt_tokens, used.completion_tokens, used.prompt_tokens + used.completion_tokens
    return reply.ResponseUsage(*counts, reply.InputTokens(used.cached_tokens), ReasoningTokens(used.reasoning_tokens))
