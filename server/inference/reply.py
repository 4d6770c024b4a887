"""The reply to a request, as typed events or whole. It knows nothing of how it reaches its caller."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import structlog
from msgspec import Struct

from server.background import in_thread, spawn
from server.errors import ApiError, internal_error
from server.inference.api_caller import ApiCaller
from server.inference.generation import Generation
from server.inference.request import Usage
from server.text.delta import Delta

log = structlog.get_logger()

Written = TypeVar("Written")

_MOST_EVENTS_AT_ONCE = 256  # about 64 KiB of chat chunks


class EndOfStream(Struct):
    """The last event in the protocols whose server-sent events end with `[DONE]`."""


@dataclass(frozen=True)
class ChoiceByChoice:
    """A whole reply whose choices are written one at a time, since logprobs can make them gigabytes long together."""

    envelope: Struct  # the reply, with an empty list for its `choices`
    choices: AsyncIterator[Struct]


class Writer(ABC):
    """Puts one generation into a protocol's terms: each delta as events, or the finished choices as one value."""

    @abstractmethod
    async def whole(self, choices: list[Delta]) -> Struct | ChoiceByChoice:
        """The reply to a request that does not stream, from one delta for each choice."""

    @abstractmethod
    def events(self, delta: Delta) -> Sequence[Struct]:
        """The events that tell of one delta. There may be none."""

    @abstractmethod
    async def ending(self) -> Sequence[Struct]:
        """The last events of a stream whose choices have all finished."""

    @abstractmethod
    async def failure(self, error: ApiError) -> Sequence[Struct]:
        """The last events of a stream that an error has broken off."""

    def is_expensive(self, delta: Delta) -> bool:
        """Whether writing this delta takes so long that it must not hold up the event loop."""
        return False


class Reply(ABC):
    """What a protocol gives its caller. One of `events` and `whole` is read, once, as `streams` says.

    The work begins when it is first read, and is abandoned when that generator is closed or cancelled.
    """

    def __init__(self, streams: bool, usage: Usage) -> None:
        self.streams = streams
        self.usage = usage  # so far
        self.error: ApiError | None = None  # what broke the stream off

    @abstractmethod
    def events(self) -> AsyncGenerator[Sequence[Struct], None]:
        """Yields the events in groups of a bounded size, each as soon as it is known.

        The first group may be empty, and says that the stream has begun. An error before it is raised. A later one
        becomes the protocol's last events, and is left in `error`.
        """

    @abstractmethod
    def whole(self) -> AsyncGenerator[bytes, None]:
        """Yields the reply's JSON in pieces, each made when the one before has been taken. An error is raised."""

    @abstractmethod
    def stop(self, error: ApiError) -> None:
        """Ends the reply early with this error, as when its client has left."""

    @abstractmethod
    def wake(self) -> None:
        """Makes a waiting `events` yield at once, an empty group if it has nothing, so that a keep-alive can go out."""


@contextlib.contextmanager
def stopping_when_left(reply: Reply, caller: ApiCaller) -> Iterator[Reply]:
    """Stops the reply if its caller leaves within this context."""

    async def watch() -> None:
        reply.stop(await caller.leaves())

    watcher = spawn("client watch", watch(), lambda reason: reply.stop(ApiError(500, reason)))
    try:
        yield reply
    finally:
        watcher.cancel()


class ValueReply(Reply):
    """A reply that is complete already, such as embeddings or a count of tokens."""

    def __init__(self, value: object, prompt_tokens: int = 0, is_large: bool = False) -> None:
        """`value` is anything that msgspec encodes. A large one is encoded in a thread."""
        super().__init__(streams=False, usage=Usage(prompt_tokens))
        self.value = value
        self._is_large = is_large

    def events(self) -> AsyncGenerator[Sequence[Struct], None]:
        raise TypeError("This reply does not stream.")

    async def whole(self) -> AsyncGenerator[bytes, None]:
        if self._is_large:
            yield await in_thread(msgspec.json.encode, self.value)
        else:
            yield msgspec.json.encode(self.value)

    def stop(self, error: ApiError) -> None:
        """There is nothing left to stop."""

    def wake(self) -> None:
        """There is nothing to wait for."""


class GenerationReply(Reply):
    """The reply that a writer makes of a generation in this process."""

    def __init__(self, generation: Generation, writer: Writer, streams: bool, log_fields: dict[str, Any]) -> None:
        """`log_fields` are those of the request's line in the log, which gets the counts of its tokens."""
        super().__init__(streams, generation.usage)
        self._generation = generation
        self._writer = writer
        self._log_fields = log_fields
        self._stopped_by: ApiError | None = None

    async def events(self) -> AsyncGenerator[Sequence[Struct], None]:
        generation = self._generation
        writer = self._writer
        with self._running():
            yield []
            try:
                while not generation.finished:
                    group: list[Struct] = []
                    for delta in await generation.read():
                        is_expensive = writer.is_expensive(delta)  # as where each of many choices echoes its prompt
                        if is_expensive:
                            group += await write_in_thread(writer.events, delta)
                        else:
                            group += writer.events(delta)
                        if is_expensive or len(group) >= _MOST_EVENTS_AT_ONCE:
                            if self._stopped_by:  # which a generation that has already ended does not raise
                                raise self._stopped_by
                            yield group
                            group = []
                    yield group
                yield await writer.ending()
            except ApiError as error:
                self.error = error
            except Exception:
                fields = {**self._log_fields, "status": 500}
                log.exception("stream_failed", message="A stream ended on an internal error.", **fields)
                self.error = internal_error()
            if self.error:
                self._log_fields["status"] = self.error.status  # a header has said 200, but the log tells how it ended
                yield await writer.failure(self.error)

    async def whole(self) -> AsyncGenerator[bytes, None]:
        with self._running():
            reply = await self._writer.whole(await self._generation.fold())
        if not isinstance(reply, ChoiceByChoice):
            yield msgspec.json.encode(reply)
            return
        before, _, after = msgspec.json.encode(reply.envelope).partition(b'"choices":[]')
        yield before + b'"choices":['
        separator = b""
        async for choice in reply.choices:
            piece = separator + msgspec.json.encode(choice)
            del choice  # many times the size of its JSON, and otherwise still held while the next is written
            yield piece
            separator = b","
        yield b"]" + after

    def stop(self, error: ApiError) -> None:
        self._stopped_by = error
        self._generation.fail(error)

    def wake(self) -> None:
        self._generation.wake()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Starts the generation, and afterwards stops whatever of it still runs."""
        try:
            self._generation.start()
            if self._stopped_by:
                self._generation.fail(self._stopped_by)
            yield
        finally:
            self._generation.fail(ApiError(500, "The reply was abandoned."))
            self._log_fields.update(
                prompt_tokens=self.usage.prompt_tokens,
                cached_tokens=self.usage.cached_tokens,
                completion_tokens=self.usage.completion_tokens,
            )


async def write_in_thread(write: Callable[[Delta], Written], delta: Delta) -> Written:
    """Writes an expensive delta in a thread, and then rests as long as that took, since the worker needs the cores."""
    started = time.monotonic()
    written = await in_thread(write, delta)
    await asyncio.sleep(time.monotonic() - started)
    return written
