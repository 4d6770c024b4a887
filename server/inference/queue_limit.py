"""The one bound on work that has been accepted and has not begun, and each key's share of it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from config.settings import Settings
from server.errors import ApiError
from server.worker.link import WorkerLink

_THREADS_FOR_A_KEY = 2  # where there are several, so that one's long texts leave threads for the others


class QueueLimit:
    """Refuses a request when too many are waiting.

    Any key may fill the queue, but a full one refuses only the keys that have their equal share waiting.
    """

    def __init__(self, settings: Settings, link: WorkerLink) -> None:
        self._most = settings.max_waiting_requests
        keys = max(1, len(set(settings.api_key)))
        self._share = max(1, self._most // keys)
        self._link = link
        self._preparing: Counter[str] = Counter()
        threads = _THREADS_FOR_A_KEY if keys > 1 else self._most
        self._threads: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(threads))
        self._batch_threads: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_THREADS_FOR_A_KEY)
        )

    @asynccontextmanager
    async def place(
        self, tenant: str, prompts: int = 1, background: bool = False, was_accepted: bool = False
    ) -> AsyncIterator[None]:
        """Counts a request while a thread works on it. Once it is submitted, the link counts it.

        One that `was_accepted` by a replica that has been lost is never refused.
        """
        if background:  # its runner bounds it, and it takes no place from anyone
            async with self._batch_threads[tenant]:
                yield
            return
        waiting = self._preparing + self._link.waiting
        if waiting.total() >= self._most and waiting[tenant] >= self._share and not was_accepted:
            whose = f", and this key has its share of {self._share}" if self._share < self._most else ""
            message = f"The queue is at its limit of {self._most} (max-waiting-requests){whose}. Try again shortly."
            raise ApiError(429, message, code="queue_full")
        self._preparing[tenant] += prompts
        try:
            async with self._threads[tenant]:
                yield
        finally:
            self._preparing[tenant] -= prompts
