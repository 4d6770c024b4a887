"""What passes between an endpoint and a replica. Ray prints the arguments of a call that fails, so none has a repr."""

import asyncio
import contextlib
import pickle
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from pydantic import BaseModel

from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.models import Handler
from server.inference.reply import Reply

Handle = Any  # Ray Serve's DeploymentHandle

_MOST_EVENTS = 256  # of one piece, since the endpoint's event loop unpickles and sends them all at once


@dataclass(frozen=True, repr=False)
class RelayedRequest:
    """A request that has passed the endpoint's checks. Its caller's key stays out of Ray."""

    request_id: str
    tenant: str
    path: str  # for the log
    pickled: bytes  # its handler and its parsed body

    @staticmethod
    def of(handler: Handler[Any], body: BaseModel, caller: ApiCaller) -> "RelayedRequest":
        """Packs a request. A large body takes a while, so this belongs in a thread."""
        return RelayedRequest(caller.request_id, caller.tenant, caller.path, pickle.dumps((handler, body)))

    def unpacked(self) -> tuple[Handler[Any], BaseModel]:
        handler, body = pickle.loads(self.pickled)
        return handler, body


@dataclass(repr=False)
class Piece:
    """What a replica has added to its reply. The first is empty, and says that it has taken the request."""

    replica: str
    streams: bool = False
    events: list[Struct] = field(default_factory=list)  # of a reply that streams
    json: bytearray = field(default_factory=bytearray)  # of one that does not
    refusal: ApiError | None = None  # in the last, where the request has ended with no reply or only part of one
    log: dict[str, Any] | None = None  # in the last: the fields of the request's line in the log

    @property
    def is_last(self) -> bool:
        return self.log is not None


class Outbox:
    """Gathers a reply into pieces. What comes while one is on its way joins the next, as Ray's cost is by the piece."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._streams = False
        self._unsent = deque[Piece]()
        self._grown = asyncio.Event()

    async def fill(self, reply: Reply) -> None:
        """Reads the reply to its end, however slowly the pieces are taken."""
        if not reply.streams:
            async with contextlib.aclosing(reply.whole()) as pieces:
                async for json in pieces:
                    self._open_piece().json.extend(json)
            return
        async with contextlib.aclosing(reply.events()) as groups:
            async for events in groups:
                if not self._streams:
                    self._streams = True
                    self._open_piece()  # even without events, it tells that the stream has begun
                for event in events:
                    self._open_piece().events.append(event)

    def end(self, caller: ApiCaller, refusal: ApiError | None) -> None:
        """Adds the end of the request, after all that there is."""
        last = self._open_piece()
        last.refusal = refusal
        last.log = caller.log

    async def take(self) -> Piece:
        """Waits until there is something to send, and returns the oldest piece."""
        while not self._unsent:
            self._grown.clear()
            await self._grown.wait()
        return self._unsent.popleft()

    def _open_piece(self) -> Piece:
        """The newest piece that has not been taken, or a new one if there is none with room."""
        if not self._unsent or len(self._unsent[-1].events) >= _MOST_EVENTS:
            self._unsent.append(Piece(self._replica, self._streams))
            self._grown.set()
        return self._unsent[-1]
