"""Chooses among the replicas that would serve a conversation equally well. It needs no Ray."""

import itertools
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

Replica = TypeVar("Replica", bound=Hashable)

_ARRIVAL_SECONDS = 2  # after which a request that has not arrived is taken to have been cancelled


class Spreader(Generic[Replica]):
    """Gives a request the least busy replica, and lets equals take turns.

    A replica's own count of its requests lags a burst, so those that are still on their way to it are added.
    """

    def __init__(self) -> None:
        self._on_their_way: dict[str, tuple[Replica, float]] = {}  # by request: where to, and since when
        self._turns = itertools.count()
        self._last_turns: dict[Replica, int] = {}

    def choose(self, request: str, loads: Mapping[Replica, int]) -> Replica:
        """The replica for a request, out of those whose counts of requests are given."""
        now = time.monotonic()
        self._on_their_way = {
            other: (replica, since)
            for other, (replica, since) in self._on_their_way.items()
            if other != request and now - since < _ARRIVAL_SECONDS
        }
        coming = Counter(replica for replica, _ in self._on_their_way.values())
        chosen = min(loads, key=lambda replica: (loads[replica] + coming[replica], self._last_turns.get(replica, -1)))
        self._on_their_way[request] = (chosen, now)
        self._last_turns[chosen] = next(self._turns)
        return chosen

    def sent(self, request: str) -> None:
        """Notes that a request now counts among some replica's."""
        self._on_their_way.pop(request, None)

    def keep_only(self, replicas: set[Replica]) -> None:
        """Forgets the replicas that are gone."""
        self._last_turns = {replica: turn for replica, turn in self._last_turns.items() if replica in replicas}
