"""Requests that the server makes to itself for a key, so that they meet the same checks and give the same replies."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp, Message

from server.background import first_set, is_set_within
from server.http.scope import OWN_CALL, OwnCall

_MOST_BYTES = 256 << 20
_UNAVAILABLE_PAUSES = (1, 2, 4)  # seconds. A server that is stopping interrupts the call before they run out.


@dataclass
class Answer:
    status: int = 0
    body: bytearray = field(default_factory=bytearray)  # unless it was streamed
    too_large: bool = False


@dataclass
class Call:
    app: ASGIApp
    caller: OwnCall
    path: str
    body: bytes
    request_id: str
    interrupted: asyncio.Event  # it then ends as if its client had left
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    scope: dict[str, Any] = field(default_factory=dict)
    on_events: Callable[[bytes], object] | None = None  # gets a stream's whole events

    async def answer(self) -> Answer:
        """Waits out a full queue, and a short time without the model."""
        pauses = iter(_UNAVAILABLE_PAUSES)
        while True:
            answer = await asyncio.create_task(self._once())  # a body's memory counts until its task ends
            pause = 1 if answer.status == 429 else next(pauses, 0) if answer.status == 503 else 0
            if not pause or await is_set_within(self.interrupted, pause):
                return answer

    async def _once(self) -> Answer:
        answer, unsent, gone = Answer(), [self.body], asyncio.Event()

        async def receive() -> Message:
            if unsent:
                return {"type": "http.request", "body": unsent.pop()}
            await first_set(self.interrupted, gone)
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            answer.status = message.get("status", answer.status)
            if self.on_events and answer.status == 200:
                self.on_events(message.get("body", b""))
            elif len(answer.body) <= _MOST_BYTES:
                answer.body += message.get("body", b"")
            else:
                answer.too_large = True
                gone.set()

        headers = [(b"host", b"localhost"), (b"x-request-id", self.request_id.encode()), *self.headers]
        scope = {"type": "http", "method": "POST", "scheme": "http", "path": self.path, "query_string": b""}
        await self.app(scope | {"headers": headers, OWN_CALL: self.caller} | self.scope, receive, send)
        return answer
