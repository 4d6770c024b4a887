"""uvicorn's HTTP connection, with bounds on what a slow or silent client can hold."""

import asyncio
import contextlib
import socket
from typing import Any

import structlog
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from server.http.connection_limit import ConnectionLimit

log = structlog.get_logger()

_CHECKS = 4  # of each connection, within one slow-client-timeout
_UNSENT_BYTES = 64 << 10  # in the kernel, which would otherwise take megabytes for a client that does not read
_HEADER_BYTES = 256 << 10


class ClientConnection(HttpToolsProtocol):
    """One client's HTTP connection, which is dropped once the client has stalled for `patience` seconds."""

    def __init__(self, *arguments: Any, patience: float, limit: ConnectionLimit, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._patience = patience
        self._limit = limit
        self._unread_checks = 0  # in a row, at which the client had taken none of its reply
        self._unsent_checks = 0  # in a row, at which it had not sent the headers of its next request
        self._buffered = 0  # the bytes of the reply that were waiting at the last check
        self._header_bytes: int | None = None  # None outside a request's headers

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with contextlib.suppress(OSError, AttributeError):  # not every system has it
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._timer = self.loop.call_later(self._patience / _CHECKS, self._check)
        self._limit.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._limit.closed(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._limit.heard(self)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > _HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are longer than {_HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._unsent_checks = 0
        if self.parser.get_method() == b"POST" and not self._limit.admits_work():
            self.scope["state"]["crowded"] = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self.cycle and not self.cycle.response_complete:  # a refusal may come before the body
            self._limit.asked(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline:
            self._report_idle()
        super().on_response_complete()

    def handle_websocket_upgrade(self) -> None:
        """Lets go of the connection: its transport goes to another protocol, so this one never hears of its end."""
        self._timer.cancel()
        self._limit.closed(self)
        super().handle_websocket_upgrade()

    def shed(self) -> None:
        self.transport.abort()

    def resume_writing(self) -> None:
        self._unread_checks = 0
        super().resume_writing()

    def _report_idle(self) -> None:
        if not self.transport.get_write_buffer_size():  # shedding it would lose the reply's end
            self._limit.answered(self)

    def _check(self) -> None:
        """Drops a client that has stalled for too long, or else sets the timer for the next check."""
        before = self._buffered
        self._buffered = self.transport.get_write_buffer_size()
        if self.cycle and self.cycle.response_complete:
            self._report_idle()
        is_stuck = 0 < before <= self._buffered
        self._unread_checks = self._unread_checks + 1 if is_stuck else 0
        # Between requests uvicorn has a timer of its own, but the next byte cancels it.
        awaits_request = (self.cycle is None or self.cycle.response_complete) and self.timeout_keep_alive_task is None
        self._unsent_checks = self._unsent_checks + 1 if awaits_request and not self._buffered else 0
        if self._unread_checks >= _CHECKS:
            self._drop("left its reply unread")
        elif self._unsent_checks > _CHECKS:
            self._drop("sent no whole request")
        else:
            self._timer = self.loop.call_later(self._patience / _CHECKS, self._check)

    def _drop(self, what: str) -> None:
        message = f"Dropped a client that {what} for {self._patience:g} seconds (slow-client-timeout)."
        log.info("client_dropped", message=message)
        self.transport.abort()
