"""Requests that the server makes to itself for a key, so that they meet the same checks and give the same replies."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from server.background import first_set
from server.errors import ApiError
from server.http.error_reply import ErrorReply, openai_error
from server.http.scope import OWN_CALL, OwnCall
from server.jobs.outages import Outage, Outages

_MOST_BYTES = 256 << 20
_TRY_LATER = (429, 503)
_CLIENT_LEFT = 499
_MOST_LOST_WORKERS = 3


@dataclass
class Answer:
    status: int = 0
    body: bytearray = field(default_factory=bytearray)  # unless it was streamed
    too_large: bool = False

    @classmethod
    def of(cls, error: ApiError) -> "Answer":
        return cls(error.status, bytearray(msgspec.json.encode(openai_error(error))))

    def error(self) -> ApiError:
        """What a reply that is not a success says."""
        error = msgspec.json.decode(self.body, type=ErrorReply).error
        return ApiError(self.status, error.message, error.param, error.code)


@dataclass(eq=False)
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
    model: str | None = None  # as the body names it
    outages: Outages = field(default_factory=Outages)  # calls that share these wait together
    on_wait: Callable[[str | None], object] = lambda reason: None  # told why it waits, and None when it has stopped
    deadline: float = math.inf  # the time at which it stops waiting

    async def answer(self) -> Answer:
        """Makes the request, and makes it again for as long as the model is unavailable or its queue is full.

        It gives the refusal if it is interrupted, if its deadline passes, or if it keeps costing the model its worker.
        """
        outage = self.outages.of(self.caller, self.model)
        try:
            return await self._answer_after(outage)
        finally:
            outage.on_end.discard(self._stop_waiting)

    def _stop_waiting(self) -> None:
        self.on_wait(None)

    async def _answer_after(self, outage: Outage) -> Answer:
        lost_workers = 0
        while True:
            if refusal := outage.refusal:
                self.on_wait(refusal.message)
                outage.on_end.add(self._stop_waiting)
                if not await self._wait(outage):
                    return Answer.of(outage.refusal or refusal)
            tries_alone = outage.refusal is not None
            answer = await asyncio.create_task(self._once(outage))  # a body's memory counts until its task ends
            if answer.status not in _TRY_LATER or self.interrupted.is_set():
                return answer
            outage.refused(refusal := answer.error())
            if tries_alone and refusal.code == "worker_lost":
                lost_workers += 1
                if lost_workers == _MOST_LOST_WORKERS:
                    return Answer.of(_kills_workers(refusal))

    async def _wait(self, outage: Outage) -> bool:
        """Waits until it may try again. False if it is interrupted first, or its deadline passes."""
        turn = asyncio.create_task(outage.wait())
        interruption = asyncio.create_task(self.interrupted.wait())
        seconds = self.deadline - time.time() if math.isfinite(self.deadline) else None
        try:
            await asyncio.wait([turn, interruption], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            return turn.done() and not self.interrupted.is_set()
        finally:
            turn.cancel()
            interruption.cancel()

    async def _once(self, outage: Outage) -> Answer:
        answer, unsent, gone = Answer(), [self.body], asyncio.Event()

        async def receive() -> Message:
            if unsent:
                return {"type": "http.request", "body": unsent.pop()}
            await first_set(self.interrupted, gone)
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                answer.status = message["status"]
                if answer.status not in (*_TRY_LATER, _CLIENT_LEFT):
                    outage.end()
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


def _kills_workers(refusal: ApiError) -> ApiError:
    message = (
        f"The model was lost {_MOST_LOST_WORKERS} times while its worker had this request, so the request is not "
        f"tried again. {refusal.message}"
    )
    return ApiError(500, message, code="worker_crashed")
