"""Paces the stored work that waits for a model, so that however much of it there is, one request tries at a time."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

import structlog

from server.background import is_set_within
from server.errors import ApiError
from server.http.scope import OwnCall

log = structlog.get_logger()

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 30.0


class Outage:
    """Whether a model refuses one caller's requests just now, and the queue of those that wait to try it again."""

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
        """Lets all that waits go."""
        self.refusal = None
        self._over.set()
        while self.on_end:
            self.on_end.pop()()

    async def wait(self) -> None:
        """Returns when the outage is over, or when it is this request's turn to find out."""
        async with self._queue:
            await is_set_within(self._over, self._pause)
            if self.refusal and self.refusal.status == 429:  # a queue is soon shorter
                self._pause = FIRST_PAUSE_SECONDS
            else:
                self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)


class Outages:
    """The `Outage` of each caller and model. One is forgotten when no request holds it any more."""

    def __init__(self) -> None:
        self._outages = WeakValueDictionary[tuple[OwnCall, str | None], Outage]()

    def of(self, caller: OwnCall, model: str | None) -> Outage:
        return self._outages.setdefault((caller, model), Outage())
