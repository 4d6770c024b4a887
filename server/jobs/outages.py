"""Has stored work wait for a model that is unavailable. However much of it there is, one request tries at a time."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakValueDictionary

import structlog

from server.background import is_set_within
from server.errors import CLIENT_LEFT, ApiError
from server.inference.api_caller import ApiCaller, CallerKind
from server.inference.models import PendingReply
from server.inference.reply import Reply

log = structlog.get_logger()

Read = TypeVar("Read")

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0
_TRY_LATER = (429, 503)
_MOST_LOST_WORKERS = 3


class Outage:
    """Whether a model refuses one key's requests just now, and the queue of those that wait to try it again."""

    def __init__(self) -> None:
        self.refusal: ApiError | None = None  # the latest, while the outage lasts
        self.on_end: set[Callable[[], object]] = set()  # of the requests that have met it, whether they wait or try
        self._over = asyncio.Event()
        self._queue = asyncio.Lock()
        self._pause = FIRST_PAUSE_SECONDS

    def refused(self, refusal: ApiError) -> None:
        """Begins the outage, or notes that it goes on."""
        if self.refusal is None:
            self._over.clear()
            self._pause = FIRST_PAUSE_SECONDS
            log.info("stored_work_waiting", message=f"Stored work waits, and is tried again. {refusal.message}")
        self.refusal = refusal

    def end(self) -> None:
        """Ends the outage, and lets all that waits go."""
        self.refusal = None
        self._over.set()
        while self.on_end:
            on_end = self.on_end.pop()
            on_end()

    async def wait(self) -> None:
        """Returns when the outage is over, or when it is this request's turn to find out."""
        async with self._queue:
            await is_set_within(self._over, self._pause)
            if self.refusal and self.refusal.status == 429:  # a full queue clears soon
                self._pause = FIRST_PAUSE_SECONDS
            else:
                self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)


class Outages:
    """The `Outage` of each key and model. One is forgotten when no request holds it any more."""

    def __init__(self) -> None:
        self._outages = WeakValueDictionary[tuple[str, str], Outage]()

    def of(self, tenant: str, model: str) -> Outage:
        return self._outages.setdefault((tenant, model), Outage())


@dataclass(eq=False, kw_only=True)
class RetriedRequest:
    """A request of stored work, which is made again for as long as its model is unavailable or its queue is full."""

    respond: Callable[[ApiCaller], PendingReply]  # makes it once
    request_id: str
    tenant: str
    kind: CallerKind
    path: str  # of the route that would take it over HTTP
    interrupted: asyncio.Event  # it then ends as if its client had left
    outage: Outage = field(default_factory=Outage)  # requests that share one wait together
    on_wait: Callable[[str | None], object] = lambda reason: None  # told why it waits, and None when it has stopped
    deadline: float = math.inf  # the time at which it stops waiting

    async def run(self, read: Callable[[Reply], Awaitable[Read]]) -> Read:
        """Returns what `read` makes of the reply, or raises the request's error.

        That is the latest refusal if it is interrupted or its deadline passes, and a 500 if it keeps costing the model
        its worker.
        """
        try:
            return await self._run(read)
        finally:
            self.outage.on_end.discard(self._stop_waiting)

    async def _run(self, read: Callable[[Reply], Awaitable[Read]]) -> Read:
        outage = self.outage
        lost_workers = 0
        while True:
            if refusal := outage.refusal:
                self.on_wait(refusal.message)
                outage.on_end.add(self._stop_waiting)
                if not await self._wait_for_turn():
                    raise (outage.refusal or refusal).copy()
            tries_alone = outage.refusal is not None
            try:
                # In a task of its own, since the limit on bodies' memory counts a body until its task ends.
                return await asyncio.create_task(self._try(read))
            except ApiError as error:
                if error.status not in _TRY_LATER or self.interrupted.is_set():
                    raise
                outage.refused(error.copy())
                if tries_alone and error.code == "worker_lost":
                    lost_workers += 1
                    if lost_workers == _MOST_LOST_WORKERS:
                        raise _kills_workers(error) from None

    async def _try(self, read: Callable[[Reply], Awaitable[Read]]) -> Read:
        """Makes the request once. Any answer from the model ends the outage, and a stream's beginning is one."""
        caller = ApiCaller(self.request_id, self.tenant, self.kind, self.path, left=self.interrupted)
        try:
            async with self.respond(caller) as reply:
                if reply.streams:
                    self.outage.end()
                    return await read(reply)
                result = await read(reply)
        except ApiError as error:
            if error.status not in (*_TRY_LATER, CLIENT_LEFT):
                self.outage.end()
            raise
        self.outage.end()
        return result

    async def _wait_for_turn(self) -> bool:
        """Waits until it may try again. False if it is interrupted first, or its deadline passes."""
        turn = asyncio.create_task(self.outage.wait())
        interruption = asyncio.create_task(self.interrupted.wait())
        seconds = self.deadline - time.time() if math.isfinite(self.deadline) else None
        try:
            await asyncio.wait([turn, interruption], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            return turn.done() and not self.interrupted.is_set()
        finally:
            turn.cancel()
            interruption.cancel()

    def _stop_waiting(self) -> None:
        self.on_wait(None)


def _kills_workers(refusal: ApiError) -> ApiError:
    message = (
        f"The model was lost {_MOST_LOST_WORKERS} times while its worker had this request, so the request is not "
        f"tried again. {refusal.message}"
    )
    return ApiError(500, message, code="worker_crashed")
