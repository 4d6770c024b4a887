"""A replica's reply, as the endpoint reads it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from msgspec import Struct

from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.models import Handler
from server.inference.reply import Reply
from server.inference.request import Usage
from server.replicas.exchange import Piece


class RelayedReply(Reply):
    """The reply that a replica makes. It is read after `begin`, and is closed afterwards."""

    def __init__(self, pieces: AsyncGenerator[Piece, None], handler: Handler[Any], caller: ApiCaller) -> None:
        super().__init__(streams=False, usage=Usage(prompt_tokens=0))  # the replica counts the tokens
        self._pieces = pieces
        self._handler = handler
        self._caller = caller
        self._fetching: asyncio.Future[Piece] | None = None  # the next piece, which is asked for only when it is needed
        self._woken = asyncio.Event()
        self._stopped_by: ApiError | None = None

    async def begin(self) -> None:
        """Waits for the first piece, which tells whether the reply streams, and raises any refusal."""
        while not (first := await self._peek()):
            pass
        self.streams = first.streams
        if first.refusal and not first.streams:
            await self._take()

    async def close(self) -> None:
        """Cancels the request, unless it has ended."""
        if self._fetching:
            self._fetching.cancel()
            await asyncio.gather(self._fetching, return_exceptions=True)
        await self._pieces.aclose()

    async def events(self) -> AsyncGenerator[Sequence[Struct], None]:
        yield []
        count = 0
        try:
            while True:
                piece = await self._take()
                events = piece.events if piece else []
                count += len(events)
                yield events
                if piece and piece.is_last:
                    return
        except ApiError as error:
            self.error = error
            self._caller.log["status"] = error.status  # a header has said 200, but the log tells how it ended
            yield self._handler.broken_off(error, count)

    async def whole(self) -> AsyncGenerator[bytes, None]:
        while True:
            if piece := await self._take():
                yield bytes(piece.json)
                if piece.is_last:
                    return

    def stop(self, error: ApiError) -> None:
        self._stopped_by = self._stopped_by or error
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def _peek(self) -> Piece | None:
        """Waits for the next piece, and leaves it to be taken. It returns None if `wake` comes first."""
        if self._fetching is None:
            self._fetching = asyncio.ensure_future(anext(self._pieces))
            self._fetching.add_done_callback(lambda _: self.wake())
        if not (self._fetching.done() or self._stopped_by):
            await self._woken.wait()
        self._woken.clear()
        if self._stopped_by:
            raise self._stopped_by
        return self._fetching.result() if self._fetching.done() else None

    async def _take(self) -> Piece | None:
        """Takes the next piece as `_peek` finds it, and raises the refusal that it may hold."""
        if piece := await self._peek():
            self._fetching = None
            self._caller.log.update(piece.log or {})
            if piece.refusal:
                raise piece.refusal
        return piece
