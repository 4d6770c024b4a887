"""Keeps the latest responses in memory, each key's apart, within one bound on all their bytes."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from config.sizes import format_size
from server.errors import ApiError

Result = TypeVar("Result")

ENTRY_BYTES = 400  # a key, two bytes objects and their place in the table


class StoredResponse(NamedTuple):
    """A response with its whole history, both as JSON. It stands alone, so losing one never breaks a later one."""

    response: bytes
    history: bytes  # every item up to and including the response's output

    @property
    def size(self) -> int:
        return ENTRY_BYTES + len(self.response) + len(self.history)


class ResponseStores:
    """A store for each key, all within one bound on their bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._stores: dict[str, ResponseStore] = {}

    def of(self, tenant: str) -> "ResponseStore":
        if tenant not in self._stores:
            self._stores[tenant] = ResponseStore(self._most_bytes, self._stores.values())
        return self._stores[tenant]


class ResponseStore:
    """One key's responses. Whichever of the `sharers` holds most makes room, so a flood evicts only its own."""

    def __init__(self, most_bytes: int, sharers: Collection["ResponseStore"] = ()) -> None:
        self._most_bytes = most_bytes
        self._sharers = sharers
        self._bytes = 0
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()  # the least recently used first

    async def consult(self, work: Callable[["ResponseStore"], Result]) -> Result:
        """Runs `work` on this store. A store on disk or in another process does so off the event loop."""
        return work(self)

    def put(self, response_id: str, entry: StoredResponse) -> bool:
        """Stores a response, and returns whether it was kept. One that would itself have to go pushes nothing out."""
        others = [store for store in self._sharers if store is not self]
        if entry.size + sum(min(store._bytes, entry.size) for store in others) > self._most_bytes:
            return False
        self._set(response_id, entry)
        while self._bytes + sum(store._bytes for store in others) > self._most_bytes:
            largest = max([self, *others], key=lambda store: store._bytes)
            largest._set(next(iter(largest._entries)), None)
        return True

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        """A stored response, or a 404 that names `param`."""
        if response_id not in self._entries:
            raise self._missing(response_id, param)
        self._entries.move_to_end(response_id)
        return self._entries[response_id]

    def response(self, response_id: str) -> bytes:
        """A response's JSON, without its history."""
        return self.get(response_id).response

    def delete(self, response_id: str) -> None:
        self.get(response_id)  # raises if there is none
        self._set(response_id, None)

    def _set(self, response_id: str, entry: StoredResponse | None) -> None:
        """Stores an entry, or with None removes one. Every change goes through here, to keep the count of bytes."""
        if old := self._entries.pop(response_id, None):
            self._bytes -= old.size
        if entry:
            self._entries[response_id] = entry
            self._bytes += entry.size

    def _retention(self) -> str:
        """A sentence that says for how long responses are kept."""
        size = format_size(self._most_bytes)
        return f"Responses stay in memory until the server stops or newer ones fill {size} (response-store-bytes)."

    def _missing(self, response_id: str, param: str | None) -> ApiError:
        reason = "This server stores no responses (response-store-bytes is 0)."
        if self._most_bytes:
            reason = f"It has expired, was deleted, is still running, or was never stored. {self._retention()}"
        code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
        return ApiError(404, f"Response {response_id[:100]!r} was not found. {reason}", param, code)
