"""Remembers a WebSocket's latest response, so that the next can go on from it although nothing was stored."""

import contextlib
from typing import Any

import msgspec
from msgspec import Raw, Struct

from server.errors import ApiError
from server.http.reply import encode_json
from server.inference.response_store import ResponseStore, StoredResponse


class _Response(Struct):
    id: str
    output: list[Raw]
    store: bool


class _Ending(Struct):
    response: _Response


class SocketHistory:
    """`store` bounds the memory of all sockets together. A client whose history has gone from it sends it again."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._latest = ""
        self._base, self._items = b"null", list[Raw]()  # of the request under way: a stored response, and what follows

    def extend(self, fields: dict[str, Any]) -> str | None:
        """Puts the remembered items before the request's own, and gives the id that they stand for."""
        self._base, self._items = bytes(fields.get("previous_response_id", b"null")), _items_of(fields.get("input"))
        if not self._latest or self._base != encode_json(self._latest):
            return None
        try:
            self._base, earlier = self._store.get(self._latest)
        except ApiError:
            return None
        self._items = _items_of(Raw(earlier)) + self._items
        fields |= {"previous_response_id": Raw(self._base), "input": self._items}
        return self._latest

    def notice(self, event: bytes) -> None:
        if event.startswith((b'{"type":"response.completed"', b'{"type":"response.incomplete"')):
            response = msgspec.json.decode(event, type=_Ending).response
            self.close()
            # After a compaction, the history is whatever the client makes of it.
            compacted = any(bytes(each).startswith(b'{"type":"compaction"') for each in response.output)
            if not (response.store or compacted):
                self._latest = response.id
                self._store.put(response.id, StoredResponse(self._base, encode_json(self._items + response.output)))
            self._items = []

    def forget(self, response_id: str) -> None:
        if response_id == self._latest:
            self.close()

    def close(self) -> None:
        with contextlib.suppress(ApiError):
            self._store.delete(self._latest)
        self._latest = ""


def _items_of(given: Raw | None) -> list[Raw]:
    try:
        items = msgspec.json.decode(given or b"null", type=list[Raw] | str | None)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"Invalid 'input': {error}.", "input") from None
    return [Raw(encode_json({"role": "user", "content": items}))] if isinstance(items, str) else items or []
