"""The records of batches, and the room that each holds in its key's quota.

A batch holds room before it uses it: for its files when it is created, for an error line for each request when it is
validated, and for each result as that comes. So it can always end, with every result that it has counted.
"""

import sqlite3
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from server.errors import ApiError
from server.store.batch import BatchJob, BatchUsage, LineError, LineErrors
from server.store.files import LEAST_FILE_BYTES, File, Files, ResultKind, insert_file, result_file_id
from server.store.records import Records

_MOST_OPEN = 1000  # for one key
_PIECE_BYTES = 1 << 20  # of results that are read at once
_OPENING_BYTES = 2 * LEAST_FILE_BYTES + 1024  # for its two files, and for what its record gains
_RECORDS_PART = 4  # batches' own records get one part in so many of the quota

# How SQLite lays a row out.
_PAGE_BYTES = 4096
_LEAST_CELL_BYTES = 512
_ROW_BYTES = 64
_INDEX_BYTES = 96


class LineResult(NamedTuple):
    """What came of one line of a batch's input file."""

    number: int
    failed: bool
    line: bytes  # of the output file or the error file
    usage: BatchUsage


class Written(NamedTuple):
    """How far a batch's files have been written."""

    line: int  # the number of the last line of the input that is in one of them
    output_bytes: int
    error_bytes: int


class _Row(NamedTuple):
    place: int  # in the order of creation
    batch: BatchJob


class BatchRecords:
    """The records of all keys' batches."""

    def __init__(self, records: Records, files: Files) -> None:
        self._records = records
        self._files = files

    def unended(self) -> list[tuple[str, str]]:
        """The owner and the id of each batch that has not ended, the oldest first."""
        query = "SELECT owner, id FROM batches WHERE NOT ended ORDER BY place"
        return self._records.read_now(lambda connection: connection.execute(query).fetchall())

    async def create(self, owner: str, batch: BatchJob, output_seconds: int | None) -> None:
        """Records a new batch, or refuses it. Its result files will expire after `output_seconds`, if that is given."""

        def insert(connection: sqlite3.Connection) -> None:
            purpose = self._files.find(connection, owner, batch.input_file_id, "input_file_id").purpose
            if purpose != "batch":
                raise ApiError(400, f"The input file's purpose is {purpose!r}, and must be 'batch'.", "input_file_id")
            [count] = connection.execute(
                "SELECT count(*) FROM batches WHERE NOT ended AND owner = ?", [owner]
            ).fetchone()
            if count >= _MOST_OPEN:
                raise ApiError(429, f"This key has {count} batches that have not ended.", code="queue_full")
            _forget_oldest(connection, owner, self._files.quota // _RECORDS_PART)
            connection.execute(
                "INSERT INTO batches (id, owner, input_file, output_seconds, ended, held_bytes, batch) "
                "VALUES (?, ?, ?, ?, 0, ?, ?)",
                (batch.id, owner, batch.input_file_id, output_seconds, _OPENING_BYTES, msgspec.json.encode(batch)),
            )
            self._files.check_room(self._files.room_in(connection, owner))

        await self._records.write(insert)

    async def get(self, owner: str, batch_id: str) -> BatchJob:
        return await self._records.read(lambda connection: _find(connection, owner, batch_id).batch)

    async def page(self, owner: str, after: str | None, limit: int) -> list[BatchJob]:
        """A page of a key's batches, the newest first."""

        def select(connection: sqlite3.Connection) -> list[BatchJob]:
            before = 2**62 if after is None else _find(connection, owner, after, "after").place
            query = "SELECT batch FROM batches WHERE owner = ? AND place < ? ORDER BY place DESC LIMIT ?"
            rows = connection.execute(query, (owner, before, limit))
            return [msgspec.json.decode(encoded, type=BatchJob) for [encoded] in rows]

        return await self._records.read(select)

    def of(self, owner: str, batch_id: str) -> "BatchRecord":
        return BatchRecord(self._records, self._files, owner, batch_id)


class BatchRecord:
    """One batch, with the results that are not yet in its files."""

    def __init__(self, records: Records, files: Files, owner: str, batch_id: str) -> None:
        self._records = records
        self._files = files
        self.owner = owner
        self.id = batch_id

    async def get(self) -> BatchJob:
        return await self._records.read(lambda connection: _find(connection, self.owner, self.id).batch)

    async def change(self, edit: Callable[[BatchJob], object]) -> BatchJob:
        """Applies `edit` to the batch in one transaction, and returns the batch as it then is."""
        return await self._records.write(lambda connection: self._change(connection, edit))

    async def begin(self, requests: int, reserved_bytes: int) -> bool:
        """Notes that its input is valid, and holds room for its error file. False if the quota has none."""

        def enter(batch: BatchJob) -> None:
            batch.request_counts.total = requests
            if batch.status == "validating":
                batch.enter("in_progress", time.time())

        def begin(connection: sqlite3.Connection) -> bool:
            if not self._hold(connection, reserved_bytes):
                return False
            self._change(connection, enter)
            return True

        return await self._records.write(begin)

    async def answered(self) -> set[int]:
        """The numbers of the lines that have a result here."""
        query = "SELECT line FROM batch_results WHERE batch = ?"
        return await self._records.read(lambda connection: {line for [line] in connection.execute(query, [self.id])})

    async def settle(self, result: LineResult, reserved_bytes: int) -> bool:
        """Keeps a result in place of the room that was reserved for its line. False if the quota cannot take it."""

        def count(batch: BatchJob) -> None:
            if result.failed:
                batch.request_counts.failed += 1
            else:
                batch.request_counts.completed += 1
            batch.usage += result.usage

        def insert(connection: sqlite3.Connection) -> bool:
            if not self._hold(connection, max(0, _bytes_on_disk(result.line) - reserved_bytes)):
                return False
            row = self.id, result.number, result.failed, result.line
            connection.execute("INSERT INTO batch_results VALUES (?, ?, ?, ?)", row)
            self._change(connection, count)
            return True

        return await self._records.write(insert, synced=False)

    async def first_results(self, before: int) -> list[LineResult]:
        """The first few of the results here whose lines come before this one, in order and without their usage."""

        def select(connection: sqlite3.Connection) -> list[LineResult]:
            query = "SELECT line, failed, result FROM batch_results WHERE batch = ? AND line < ? ORDER BY line"
            cursor = connection.execute(query, (self.id, before))
            results = []
            size = 0
            for number, failed, line in cursor:
                results.append(LineResult(number, bool(failed), line, BatchUsage()))
                size += len(line)
                if size >= _PIECE_BYTES:
                    break
            cursor.close()
            return results

        return await self._records.read(select)

    async def written(self) -> Written:
        return await self._records.read(self._written)

    async def note_written(self, written: Written, unanswered: int) -> None:
        """Drops the results that are in the files, and counts the lines that went there without one as failed."""

        def count(batch: BatchJob) -> None:
            batch.request_counts.failed += unanswered

        def note(connection: sqlite3.Connection) -> None:
            connection.execute("DELETE FROM batch_results WHERE batch = ? AND line <= ?", (self.id, written.line))
            statement = "UPDATE batches SET written_line = ?, output_bytes = ?, error_bytes = ? WHERE id = ?"
            connection.execute(statement, (written.line, written.output_bytes, written.error_bytes, self.id))
            self._change(connection, count)

        await self._records.write(note, synced=False)

    async def end(self, edit: Callable[[BatchJob], object], errors: list[LineError]) -> BatchJob:
        """Ends the batch as `edit` says. Its files appear, and take the place of the room that it held."""

        def end(connection: sqlite3.Connection) -> BatchJob:
            written = self._written(connection)
            output_id = self._insert_file(connection, "output", written.output_bytes)
            error_id = self._insert_file(connection, "error", written.error_bytes)
            connection.execute("UPDATE batches SET held_bytes = 0 WHERE id = ?", [self.id])
            room = self._files.room_in(connection, self.owner)
            kept = errors.copy()
            while len(kept) > 1 and len(msgspec.json.encode(kept)) > room:
                kept.pop()

            def conclude(batch: BatchJob) -> None:
                batch.output_file_id = output_id
                batch.error_file_id = error_id
                batch.errors = LineErrors(kept) if kept else UNSET
                edit(batch)

            return self._change(connection, conclude)

        return await self._records.write(end)

    def _hold(self, connection: sqlite3.Connection, size: int) -> bool:
        """Takes further room in the quota. False if there is not so much."""
        if size > max(0, self._files.room_in(connection, self.owner)):
            return False
        connection.execute("UPDATE batches SET held_bytes = held_bytes + ? WHERE id = ?", (size, self.id))
        return True

    def _written(self, connection: sqlite3.Connection) -> Written:
        query = "SELECT written_line, output_bytes, error_bytes FROM batches WHERE id = ?"
        line, output_bytes, error_bytes = connection.execute(query, [self.id]).fetchone()
        return Written(line, output_bytes, error_bytes)

    def _insert_file(self, connection: sqlite3.Connection, kind: ResultKind, size: int) -> str | UnsetType:
        """Records one of its files, unless that is empty, and gives the file's id."""
        if not size:
            return UNSET
        [seconds] = connection.execute("SELECT output_seconds FROM batches WHERE id = ?", [self.id]).fetchone()
        now = int(time.time())
        file = File(result_file_id(self.id, kind), f"{self.id}_{kind}.jsonl", "batch_output", size, now)
        if seconds:
            file.expires_at = now + seconds
        insert_file(connection, self.owner, file)
        return file.id

    def _change(self, connection: sqlite3.Connection, edit: Callable[[BatchJob], object]) -> BatchJob:
        batch = _find(connection, self.owner, self.id).batch
        edit(batch)
        row = batch.ended, msgspec.json.encode(batch), self.id
        connection.execute("UPDATE batches SET ended = ?, batch = ? WHERE id = ?", row)
        return batch


def _find(connection: sqlite3.Connection, owner: str, batch_id: str, param: str | None = None) -> _Row:
    row = connection.execute(
        "SELECT place, batch FROM batches WHERE id = ? AND owner = ?", (batch_id, owner)
    ).fetchone()
    if row is None:
        raise ApiError(404, f"Batch {batch_id[:100]!r} was not found.", param, "batch_not_found")
    place, encoded = row
    return _Row(place, msgspec.json.decode(encoded, type=BatchJob))


def _forget_oldest(connection: sqlite3.Connection, owner: str, most_bytes: int) -> None:
    """Deletes ended batches, which no request can do, until the key's records are within this size. Files stay."""
    size = "SELECT total(record_bytes) FROM file_store WHERE owner = ?"
    oldest = "SELECT place FROM batches WHERE owner = ? AND ended ORDER BY place LIMIT 1"
    while connection.execute(size, [owner]).fetchone()[0] > most_bytes:
        if not connection.execute(f"DELETE FROM batches WHERE place = ({oldest})", [owner]).rowcount:
            return


def _bytes_on_disk(result: bytes) -> int:
    """What a result takes in the records: whole pages, and its part of a page that it shares with rows like it."""
    pages, rest = divmod(len(result) + _ROW_BYTES, _PAGE_BYTES)
    if pages:
        rest = max(rest, _LEAST_CELL_BYTES)
    rows_in_a_page = _PAGE_BYTES // rest
    return pages * _PAGE_BYTES + _PAGE_BYTES // rows_in_a_page + _INDEX_BYTES
