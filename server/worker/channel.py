"""The event loop's end of the socket to one worker process."""

import asyncio
from collections.abc import Callable
from typing import cast

from engine.messages import FromWorker, Step, ToWorker
from engine.wire import Unframer, frame


class WorkerChannel(asyncio.Protocol):
    """Sends messages to one worker, and calls back with its steps, when it can take more, and when it is lost."""

    _transport: asyncio.Transport

    def __init__(
        self,
        unframer: Unframer[FromWorker],
        on_step: Callable[[Step], None],
        on_writable: Callable[[], None],
        on_lost: Callable[[], None],
    ) -> None:
        self.lost = asyncio.Event()
        self.writable = False  # senders wait for this, so that little piles up before a worker that does not read
        self.reads = 0  # grows whenever the worker says anything
        self.owes_answer = False  # a step follows every message
        self._unframer = unframer
        self._on_step = on_step
        self._on_writable = on_writable
        self._on_lost = on_lost

    def send(self, message: ToWorker) -> None:
        if not self._transport.is_closing():
            self.owes_answer = True
            self._transport.write(frame(message))

    def close(self) -> None:
        self.writable = False
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.writable = True

    def data_received(self, data: bytes) -> None:
        self.reads += 1
        self.owes_answer = False
        for message in self._unframer.feed(data):
            if isinstance(message, Step):
                self._on_step(message)

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        self._on_writable()

    def connection_lost(self, exc: Exception | None) -> None:
        self.writable = False
        self._on_lost()
        self.lost.set()
