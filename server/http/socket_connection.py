"""uvicorn's WebSocket connection, under the same bounds as the others on descriptors and memory."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from server.errors import ApiError
from server.http.body import SMALL_BYTES, body_memory
from server.http.connection_limit import ConnectionLimit, crowded_error

_CONTROL_BYTES = 131  # the longest ping or pong
_TRY_AGAIN_LATER = 1013  # a WebSocket's code for closing


def connection_of(scope: Scope) -> "SocketConnection":
    """The connection that carries a WebSocket."""
    connection: SocketConnection = scope["state"]["connection"]
    return connection


class SocketConnection(WebSocketsSansIOProtocol):
    """Counts among the server's connections, and its messages count among the bodies in memory."""

    def __init__(self, *arguments: Any, limit: ConnectionLimit, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.app_state = self.app_state | {"connection": self}  # which uvicorn copies into the scope
        self._limit = limit
        self._arriving = 0  # bytes of the message that is not whole yet
        self._waiting = 0  # bytes of those that wait for their turn
        self._tenant = ""
        self._task: asyncio.Task[Any] | None = None  # that serves it, once it has been admitted

    def admit(self, tenant: str) -> None:
        """Counts its messages as this key's, until the current task ends."""
        self._tenant = tenant
        self._task = asyncio.current_task()

    def add_waiting(self, size: int) -> None:
        """Counts the bytes of a message that waits for its turn or, if they are negative, no longer does."""
        self._waiting += size
        self._hold()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keeps the connection from being shed during one request. Raises a 429 if there is no room for one more."""
        if not self._limit.admits_work():
            raise crowded_error()
        self._limit.asked(self)
        try:
            yield
        finally:
            self._limit.answered(self)

    def shed(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._limit.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limit.closed(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if len(data) > _CONTROL_BYTES:
            self._limit.heard(self)
            self._arriving += len(data)
            self._hold()
        if not self.transport.is_closing():
            super().data_received(data)

    def send_receive_event_to_app(self) -> None:
        self._arriving = 0
        super().send_receive_event_to_app()

    def _hold(self) -> None:
        """Takes its part of the memory for bodies, and closes the socket if there is no room."""
        size = self._arriving + self._waiting
        if self._task and not (self._task.done() or self.transport.is_closing()):
            counted = size if size >= SMALL_BYTES else 0
            try:
                body_memory.hold(counted, self._tenant, self.config.ws_max_size, self._task)
            except ApiError as error:
                self.conn.fail(_TRY_AGAIN_LATER, error.message[:120])
                self.transport.write(b"".join(self.conn.data_to_send()))
                self.close_sent = True
                self.transport.close()
