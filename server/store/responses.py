"""Keeps each key's responses in the records for 30 days, within its quota. None is deleted to make room."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from config.settings import Settings
from config.sizes import format_size
from server.errors import ApiError
from server.inference.response_store import ResponseStore, ResponseStores, StoredResponse
from server.store.histories import load_history, release_history, save_history
from server.store.records import DiskError, Records

Result = TypeVar("Result")

_KEPT_DAYS = 30
_SWEPT_AT_ONCE = 100  # in one transaction, for which all other work on the records waits


class Accepted(NamedTuple):
    """A background response that has not ended."""

    id: str
    runs: int  # that were begun
    is_open: bool  # its caller asked for Open Responses to the letter
    streams: bool
    cancelled: bool
    seed: int | None  # for a request that names none, so that every run gives the same text
    request: bytes
    response: bytes  # as it was queued


class _Ended(NamedTuple):
    """A response that has ended, on its way into the records."""

    entry: StoredResponse
    events: bytes = b""  # of one that streamed in the background
    last_events: bytes = b""  # those that tell how it ended, which are kept where there is no room for all


class DiskStores(ResponseStores):
    """A store in the records for each key. Those of a key that the server no longer has stay until they expire."""

    def __init__(self, settings: Settings, records: Records) -> None:
        super().__init__(settings.response_store_bytes)
        self._records = records
        self._by_tenant = {tenant: DiskStore(settings, records, owner) for tenant, owner in settings.owners.items()}

    def of(self, tenant: str) -> "DiskStore":
        return self._by_tenant[tenant]

    async def flush(self) -> None:
        """Writes the responses that a failing disk did not take."""
        for store in self._by_tenant.values():
            await store.flush()

    async def sweep(self) -> None:
        """Deletes the responses that have expired."""

        def delete_some(connection: sqlite3.Connection) -> bool:
            query = "SELECT owner, id FROM responses WHERE expires_at <= ? LIMIT ?"
            expired = connection.execute(query, (time.time(), _SWEPT_AT_ONCE)).fetchall()
            for owner, response_id in expired:
                _delete_row(connection, "responses", owner, response_id)
            return len(expired) == _SWEPT_AT_ONCE

        while await self._records.write(delete_some, synced=False):
            pass


class DiskStore(ResponseStore):
    """One key's responses. Its plain methods wait for the disk, so the event loop reaches them through `consult`.

    Memory holds only those that a failing disk has not taken, within the key's share of `response-store-bytes`.
    """

    def __init__(self, settings: Settings, records: Records, owner: str) -> None:
        super().__init__(settings.response_store_bytes)
        self._records = records
        self._owner = owner
        self._quota = settings.response_disk_bytes
        self._memory_share = settings.response_store_bytes // len(settings.owners)
        self._unwritten: dict[str, _Ended] = {}
        self._writing = threading.Lock()  # keeps `_unwritten` in step with the records
        self._threads = ThreadPoolExecutor(2, "responses")  # each key's own, so that keys take turns at the records

    async def consult(self, work: Callable[[ResponseStore], Result]) -> Result:
        return await self._in_thread(lambda: work(self))

    def put(self, response_id: str, entry: StoredResponse) -> bool:
        """Stores a response, and returns whether it was kept."""

        def insert(connection: sqlite3.Connection) -> None:
            self._insert(connection, response_id, _Ended(entry))
            self._check_quota(connection)

        if not self._most_bytes:
            return False
        with self._writing:
            try:
                self._records.write_blocking(insert)
            except DiskError:
                return self._hold(response_id, entry)
            except _QuotaError:
                return False
        return True

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        def select(connection: sqlite3.Connection) -> StoredResponse:
            response, last_item = self._find(connection, "response, last_item", response_id, param)
            return StoredResponse(response, load_history(connection, last_item))

        if unwritten := self._unwritten.get(response_id):
            return unwritten.entry
        return self._records.read_blocking(select)

    def response(self, response_id: str) -> bytes:
        if unwritten := self._unwritten.get(response_id):
            return unwritten.entry.response
        return self._records.read_blocking(lambda connection: bytes(self._find(connection, "response", response_id)[0]))

    def delete(self, response_id: str) -> None:
        """Deletes a response. Nothing changes unless the disk takes the deletion."""

        def remove(connection: sqlite3.Connection) -> None:
            if response_id not in self._unwritten:
                self._find(connection, "1", response_id)  # raises if there is none
            _delete_row(connection, "responses", self._owner, response_id)
            _delete_row(connection, "background", self._owner, response_id)

        with self._writing:
            self._records.write_blocking(remove)
            self._unwritten.pop(response_id, None)

    async def events(self, response_id: str) -> bytes:
        """The stream of a response that has ended. It is empty unless the response streamed in the background."""
        if unwritten := self._unwritten.get(response_id):
            return unwritten.events
        events: bytes = await self._records.read(lambda connection: self._find(connection, "events", response_id)[0])
        return events

    async def flush(self) -> None:
        """Writes the responses that a failing disk did not take."""
        for response_id in list(self._unwritten):
            await self._in_thread(self._write_unwritten, response_id)

    def unended(self) -> list[Accepted]:
        """The background responses that an earlier server left, the oldest first."""
        query = f"SELECT {', '.join(Accepted._fields)} FROM background WHERE owner = ? ORDER BY rowid"
        rows = self._records.read_now(lambda connection: connection.execute(query, [self._owner]).fetchall())
        return [Accepted(*row) for row in rows]

    async def accept(self, accepted: Accepted, history: bytes) -> None:
        """Records a background response with the items that it starts from, or refuses it for the quota."""

        def insert(connection: sqlite3.Connection) -> None:
            row = accepted._asdict() | {"owner": self._owner}
            row["last_item"] = save_history(connection, self._owner, history)
            values = ", ".join(f":{column}" for column in row)
            connection.execute(f"INSERT INTO background ({', '.join(row)}) VALUES ({values})", row)
            self._check_quota(connection)

        await self._in_thread(self._records.write_blocking, insert)

    async def accepted_history(self, response_id: str) -> bytes | None:
        """The items that a background response starts from. Records of format 1 did not keep them."""

        def select(connection: sqlite3.Connection) -> bytes | None:
            [last_item] = connection.execute("SELECT last_item FROM background WHERE id = ?", [response_id]).fetchone()
            return None if last_item is None else load_history(connection, last_item)

        return await self._records.read(select)

    async def count_run(self, response_id: str) -> None:
        statement = "UPDATE background SET runs = runs + 1 WHERE id = ?"
        await self._records.write(lambda connection: connection.execute(statement, [response_id]))

    async def mark_cancelled(self, response_id: str) -> None:
        statement = "UPDATE background SET cancelled = 1 WHERE id = ?"
        await self._records.write(lambda connection: connection.execute(statement, [response_id]))

    async def end(self, response_id: str, entry: StoredResponse, events: bytes, last_events: bytes) -> None:
        """Stores a background response, whatever the quota. Its request stays until the disk has taken it."""

        def store() -> None:
            with self._writing:
                self._unwritten[response_id] = _Ended(entry, events, last_events)
            with contextlib.suppress(DiskError):
                self._write_unwritten(response_id)

        await self._in_thread(store)

    async def _in_thread(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def _hold(self, response_id: str, entry: StoredResponse) -> bool:
        """Keeps a response in memory until the disk takes it, if there is room both there and in the quota."""
        size = entry.size + sum(each.entry.size + len(each.events) for each in self._unwritten.values())
        try:
            has_room = size <= min(self._memory_share, self._records.read_blocking(self._room))
        except DiskError:
            return False
        if has_room:
            self._unwritten[response_id] = _Ended(entry)
        return has_room

    def _write_unwritten(self, response_id: str) -> None:
        with self._writing:
            if ended := self._unwritten.get(response_id):
                self._records.write_blocking(lambda connection: self._insert(connection, response_id, ended))
                del self._unwritten[response_id]

    def _insert(self, connection: sqlite3.Connection, response_id: str, ended: _Ended) -> None:
        """Adds a response, in place of its request if it ran in the background."""
        last_item = save_history(connection, self._owner, ended.entry.history)
        fits = len(ended.entry.response) + len(ended.events) <= self._room(connection)
        events = ended.events if fits else ended.last_events
        expires_at = int(time.time()) + _KEPT_DAYS * 24 * 3600
        row = self._owner, response_id, expires_at, last_item, ended.entry.response, events
        # A commit that reported a failure may have reached the disk all the same.
        connection.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", row)
        _delete_row(connection, "background", self._owner, response_id)

    def _find(
        self, connection: sqlite3.Connection, columns: str, response_id: str, param: str | None = None
    ) -> sqlite3.Row:
        """These columns of a response's row, or a 404 that names `param`."""
        query = f"SELECT {columns} FROM responses WHERE owner = ? AND id = ? AND expires_at > ?"
        row: sqlite3.Row | None = connection.execute(query, (self._owner, response_id, time.time())).fetchone()
        if row is None:
            raise self._missing(response_id, param)
        return row

    def _room(self, connection: sqlite3.Connection) -> int:
        """The bytes that are left of the key's quota."""
        query = "SELECT total(bytes) FROM response_bytes WHERE owner = ?"
        return self._quota - int(connection.execute(query, [self._owner]).fetchone()[0])

    def _check_quota(self, connection: sqlite3.Connection) -> None:
        """Ends a transaction that has added more than there was room for, which undoes it."""
        if self._room(connection) < 0:
            raise _QuotaError(self._quota)

    def _retention(self) -> str:
        return (
            f"Responses stay for {_KEPT_DAYS} days, and new ones are stored while the key's take less than "
            f"{format_size(self._quota)} (response-disk-bytes)."
        )


class _QuotaError(ApiError):
    def __init__(self, quota: int) -> None:
        message = (
            f"This key's stored responses would take more than {format_size(quota)} (response-disk-bytes). Delete some."
        )
        super().__init__(413, message, code="response_quota_exceeded")


def _delete_row(connection: sqlite3.Connection, table: str, owner: str, response_id: str) -> None:
    """Deletes a response's row, if it has one in that table, with the items that only it needs."""
    where = f"FROM {table} WHERE owner = ? AND id = ?"
    if row := connection.execute(f"SELECT last_item {where}", (owner, response_id)).fetchone():
        connection.execute(f"DELETE {where}", (owner, response_id))
        release_history(connection, row[0])
