"""uvicorn's WebSocket connection, under the same bounds as the others on descriptors and memory."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from server.errors import ApiError
from server.http.body import SMALL_BYTES, body_memory
from server.http.connection_limit import ConnectionLimit

CONNECTION = "octavo.connection"  # in the scope's state
_CONTROL_BYTES = 131  # the longest ping or pong


class SocketConnection(WebSocketsSansIOProtocol):
    def __init__(self, *arguments: Any, limit: ConnectionLimit, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.app_state = self.app_state | {CONNECTION: self}
        self._limit = limit
        self._arriving = 0  # bytes of the message that is not whole yet
        self._waiting = 0  # bytes of those that wait for their turn
        self._owner: tuple[str, asyncio.Task[Any]] | None = None

    def admit(self, tenant: str) -> None:
        """Its messages count as this key's, until the current task ends."""
        task = asyncio.current_task()
        self._owner = (tenant, task) if task else None

    def add_waiting(self, size: int) -> None:
        self._waiting += size
        self._hold()

    @contextmanager
    def busy(self) -> Iterator[bool]:
        """Gives whether there is room for one more request. Between requests, the connection may be shed."""
        if admitted := self._limit.admits_work():
            self._limit.asked(self)
        try:
            yield admitted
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
        size = self._arriving + self._waiting
        if self._owner and not (self._owner[1].done() or self.transport.is_closing()):
            try:
                body_memory.hold(
                    size if size >= SMALL_BYTES else 0, self._owner[0], self.config.ws_max_size, self._owner[1]
                )
            except ApiError as error:
                self.conn.fail(1013, error.message[:120])
                self.transport.write(b"".join(self.conn.data_to_send()))
                self.close_sent = True
                self.transport.close()
