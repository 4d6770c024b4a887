"""The records of batches. A line is a request or a result, and one transaction moves it, so it ends just once."""

import sqlite3
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from server.errors import ApiError
from server.store.batch import Batch, BatchUsage
from server.store.files import Draft, File, Files
from server.store.records import Records

_MOST_OPEN = 1000  # for one key
_PAGE_BYTES = 1 << 20


class Line(NamedTuple):
    number: int
    custom_id: str
    rank: bytes  # lines run in this order
    body: bytes


class Result(NamedTuple):
    number: int
    failed: bool
    line: bytes  # of the output file or the error file
    usage: BatchUsage


class BatchRecords:
    def __init__(self, records: Records, files: Files) -> None:
        self._records, self._files = records, files

    def unended(self) -> list[tuple[str, str]]:
        """The owner and the id of each, the oldest first."""
        query = "SELECT owner, id FROM batches WHERE NOT ended ORDER BY place"
        return self._records.read_now(lambda connection: connection.execute(query).fetchall())

    async def create(self, owner: str, batch: Batch, output_seconds: int | None) -> None:
        def insert(connection: sqlite3.Connection) -> None:
            if (
                purpose := self._files.find(connection, owner, batch.input_file_id, "input_file_id").purpose
            ) != "batch":
                raise ApiError(400, f"The input file's purpose is {purpose!r}, and must be 'batch'.", "input_file_id")
            [count] = connection.execute(
                "SELECT count(*) FROM batches WHERE NOT ended AND owner = ?", [owner]
            ).fetchone()
            if count >= _MOST_OPEN:
                raise ApiError(429, f"This key has {count} batches that have not ended.", code="queue_full")
            row = batch.id, owner, batch.input_file_id, output_seconds, msgspec.json.encode(batch)
            connection.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, 0, 0, ?)", row)

        await self._records.write(insert)

    async def get(self, owner: str, batch_id: str) -> Batch:
        return await self._records.read(lambda connection: _find(connection, owner, batch_id)[1])

    async def page(self, owner: str, after: str | None, limit: int) -> list[Batch]:
        """The newest first."""

        def select(connection: sqlite3.Connection) -> list[Batch]:
            before = 2**62 if after is None else _find(connection, owner, after, "after")[0]
            query = "SELECT batch FROM batches WHERE owner = ? AND place < ? ORDER BY place DESC LIMIT ?"
            return [
                msgspec.json.decode(row[0], type=Batch) for row in connection.execute(query, (owner, before, limit))
            ]

        return await self._records.read(select)

    def of(self, owner: str, batch_id: str) -> "BatchRecord":
        return BatchRecord(self._records, owner, batch_id)


class BatchRecord:
    """One batch with its lines."""

    def __init__(self, records: Records, owner: str, batch_id: str) -> None:
        self._records, self.owner, self.id = records, owner, batch_id

    async def get(self) -> Batch:
        return await self._records.read(lambda connection: _find(connection, self.owner, self.id)[1])

    async def change(self, edit: Callable[[Batch], object]) -> Batch:
        return await self._records.write(lambda connection: self._change(connection, edit))

    async def is_loaded(self) -> bool:
        return bool(await self._value("SELECT loaded FROM batches WHERE id = ?"))

    async def output_seconds(self) -> int | None:
        return await self._value("SELECT output_seconds FROM batches WHERE id = ?")

    async def result_bytes(self) -> int:
        return await self._value("SELECT sum(length(result)) FROM batch_results WHERE batch = ?") or 0

    async def load(self, lines: list[Line]) -> None:
        """None at all says that they have all come. One that comes again, after a restart, changes nothing."""

        def insert(connection: sqlite3.Connection) -> None:
            rows = [(self.id, *line) for line in lines]
            connection.executemany("INSERT OR IGNORE INTO batch_requests VALUES (?, ?, ?, ?, ?)", rows)
            connection.execute("UPDATE batches SET loaded = ? WHERE id = ?", (not lines, self.id))

        await self._records.write(insert, synced=False)

    async def requests(self, after: Line | None) -> list[Line]:
        """The next few that have no result, by rank."""
        query = (
            "SELECT line, custom_id, rank, body FROM batch_requests WHERE batch = ? AND (rank, line) > (?, ?) "
            "ORDER BY rank, line LIMIT 256"
        )
        given = (self.id, after.rank, after.number) if after else (self.id, b"", 0)
        return await self._records.read(lambda connection: [Line(*r) for r in _few(connection.execute(query, given))])

    async def results(self, failed: bool, after: int) -> list[tuple[int, bytes]]:
        """The next few, in the order of the input."""
        query = "SELECT line, result FROM batch_results WHERE batch = ? AND line > ? AND failed = ? ORDER BY line"
        return await self._records.read(lambda connection: _few(connection.execute(query, (self.id, after, failed))))

    async def settle(self, results: list[Result]) -> None:
        def move(connection: sqlite3.Connection, batch: Batch) -> None:
            for number, failed, line, usage in results:
                key = self.id, number
                if connection.execute("DELETE FROM batch_requests WHERE batch = ? AND line = ?", key).rowcount:
                    connection.execute("INSERT INTO batch_results VALUES (?, ?, ?, ?)", (*key, failed, line))
                    batch.request_counts.completed += not failed
                    batch.request_counts.failed += failed
                    batch.usage += usage

        await self._records.write(lambda connection: self._change(connection, lambda b: move(connection, b)), False)

    async def end(self, edit: Callable[[Batch], object], files: Iterable[tuple[Draft, File]] = ()) -> Batch:
        """Its files appear and its lines go in the same transaction."""

        def end(connection: sqlite3.Connection) -> Batch:
            for draft, file in files:
                draft.insert(connection, file)
            for table in ("batch_requests", "batch_results"):
                connection.execute(f"DELETE FROM {table} WHERE batch = ?", [self.id])
            return self._change(connection, edit)

        return await self._records.write(end)

    async def _value(self, query: str) -> int | None:
        value: int | None = await self._records.read(lambda c: c.execute(query, [self.id]).fetchone()[0])
        return value

    def _change(self, connection: sqlite3.Connection, edit: Callable[[Batch], object]) -> Batch:
        _, batch = _find(connection, self.owner, self.id)
        edit(batch)
        row = batch.ended, msgspec.json.encode(batch), self.id
        connection.execute("UPDATE batches SET ended = ?, batch = ? WHERE id = ?", row)
        return batch


def _find(connection: sqlite3.Connection, owner: str, batch_id: str, param: str | None = None) -> tuple[int, Batch]:
    row = connection.execute(
        "SELECT place, batch FROM batches WHERE id = ? AND owner = ?", (batch_id, owner)
    ).fetchone()
    if row is None:
        raise ApiError(404, f"Batch {batch_id[:100]!r} was not found.", param, "batch_not_found")
    return row[0], msgspec.json.decode(row[1], type=Batch)


def _few(cursor: sqlite3.Cursor) -> list[Any]:
    """Rows whose last column may be large, up to a bound on those."""
    rows, size = [], 0
    while size < _PAGE_BYTES and (row := cursor.fetchone()):
        rows.append(row)
        size += len(row[-1])
    cursor.close()
    return rows
