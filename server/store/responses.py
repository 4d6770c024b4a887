"""Mirrors the stored responses into the records. Memory still holds them all, and decides which go."""

import contextlib
import sqlite3
from collections.abc import Callable, Collection
from typing import TypeVar

from config.settings import Settings
from server.inference.response_store import ResponseStore, ResponseStores, Stored
from server.store.records import DiskError, Records

Result = TypeVar("Result")


class MirroredStores(ResponseStores):
    """The responses of a key that the server no longer has stay in the records, for the day that it comes back."""

    def __init__(self, settings: Settings, records: Records) -> None:
        super().__init__(settings.response_store_bytes)
        self._records, self._owners = records, settings.owners
        self.changes: dict[tuple[str, str], Stored | None] = {}  # by owner and id, until they are written
        records.read_now(self._load)

    async def flush(self) -> None:
        """What a failing disk does not take is tried again with the next."""
        changes = self.changes.copy()

        def write(connection: sqlite3.Connection) -> None:
            for key, entry in changes.items():
                connection.execute("DELETE FROM responses WHERE owner = ? AND id = ?", key)
                if entry:
                    connection.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", (*key, *entry))

        if changes:
            await self._records.write(write)
            for key, entry in changes.items():
                if self.changes.get(key, ...) is entry:
                    del self.changes[key]

    def _load(self, connection: sqlite3.Connection) -> None:
        tenants = {owner: tenant for tenant, owner in self._owners.items()}
        for owner, response_id, *entry in connection.execute("SELECT * FROM responses ORDER BY rowid"):
            if owner in tenants:
                self.of(tenants[owner]).put(response_id, Stored(*entry))
        self.changes.clear()  # a smaller bound may be a slip, so it deletes nothing

    def _new_store(self, tenant: str) -> ResponseStore:
        return _Mirrored(self._most_bytes, self._stores.values(), self, self._owners[tenant])


class _Mirrored(ResponseStore):
    _lifetime = "Responses stay until newer ones fill"

    def __init__(self, most_bytes: int, sharers: Collection[ResponseStore], stores: MirroredStores, owner: str) -> None:
        super().__init__(most_bytes, sharers)
        self._stores, self._owner = stores, owner
        self._changed = self._deleted = False

    async def consult(self, work: Callable[[ResponseStore], Result]) -> Result:
        """A failing disk leaves a new response in memory alone, but fails a deletion, which a restart would undo."""
        self._changed = self._deleted = False
        result = work(self)
        if self._changed:
            with contextlib.suppress(*([] if self._deleted else [DiskError])):
                await self._stores.flush()
        return result

    def delete(self, response_id: str) -> None:
        super().delete(response_id)
        self._deleted = True

    def _set(self, response_id: str, entry: Stored | None) -> None:
        super()._set(response_id, entry)
        self._stores.changes[self._owner, response_id], self._changed = entry, True
