"""Bounds the memory of all the large request bodies in the server together."""

import asyncio
from collections import Counter
from typing import Any

from server.errors import ApiError

FULL_BODIES = 8  # of the largest size, that there is room for


class BodyMemory:
    """Counts the bytes of the large bodies that the server holds, and refuses one that there is no room for.

    Bytes count as they arrive, so a length that is only declared takes nothing from others. They count until the
    request's task ends, since what was parsed from them lives as long.
    """

    def __init__(self) -> None:
        self._by_task: dict[asyncio.Task[Any], int] = {}
        self._by_owner = Counter[str]()

    def hold(self, size: int, owner: str, largest: int, task: asyncio.Task[Any] | None = None) -> None:
        """Sets a task's share, by default the current one's. Each owner has room for one body, whatever others hold."""
        task = task or asyncio.current_task()
        assert task is not None
        if task not in self._by_task:
            self._by_task[task] = 0
            task.add_done_callback(lambda done: self._by_owner.subtract({owner: self._by_task.pop(done)}))
        more = size - self._by_task[task]
        most = FULL_BODIES * largest
        if more > 0 and self._by_owner.total() + more > most and self._by_owner[owner] + more > largest:
            # Given back at once, or every body that is arriving would be refused along with this one.
            self._by_owner[owner] -= self._by_task[task]
            self._by_task[task] = 0
            message = (
                f"Large request bodies are at their limit of {most} bytes together "
                f"({FULL_BODIES} times max-body-bytes). Try again shortly."
            )
            raise ApiError(429, message, code="queue_full")
        self._by_task[task] = size
        self._by_owner[owner] += more
