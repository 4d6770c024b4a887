"""The SQLite database in the data folder. One thread does all its work, so the event loop never waits for a disk."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from config.errors import StartupError
from server.disk_warning import warn_of_disk
from server.errors import ApiError
from server.store.schema import APPLICATION_ID, MIGRATIONS, migrate, version_of

Result = TypeVar("Result")
Work = Callable[[sqlite3.Connection], Result]


class DiskError(ApiError):
    def __init__(self, cause: Exception) -> None:
        reason = (cause.strerror if isinstance(cause, OSError) else None) or str(cause)
        super().__init__(507, f"The server's disk cannot take this: {reason}.", code="data_dir_failing")
        warn_of_disk(reason)


class Records:
    def __init__(self, path: Path) -> None:
        self._path, self._thread = path, ThreadPoolExecutor(1, "records")
        self._unwritable: Exception | None = None
        try:
            self._connection = self._open()
        except sqlite3.DatabaseError as error:
            raise StartupError(f"{path} cannot be read: {error}. Restore it, or name another data-dir.") from None

    @property
    def writable(self) -> bool:
        return self._unwritable is None

    def read_now(self, work: Work[Result]) -> Result:
        """For the server's start."""
        try:
            return self._thread.submit(work, self._connection).result()
        except sqlite3.DatabaseError as error:
            raise StartupError(f"{self._path} cannot be read: {error}. Restore it, or name another data-dir.") from None

    async def read(self, work: Work[Result]) -> Result:
        return await self._run(lambda: work(self._connection))

    async def write(self, work: Work[Result], synced: bool = True) -> Result:
        """One transaction. Unless it is `synced`, a loss of power may undo it, though no end of the process can."""

        def transaction() -> Result:
            if self._unwritable:  # until the next start, which finds whatever could not be read either
                raise self._unwritable.with_traceback(None)
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                return work(self._connection)

        return await self._run(transaction)

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()

    async def _run(self, work: Callable[[], Result]) -> Result:
        try:
            return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, work))
        except (sqlite3.OperationalError, OSError) as error:
            raise DiskError(error) from None

    def _open(self) -> sqlite3.Connection:
        """On a disk that is full or read-only, what is there can still be read."""
        try:
            return self._open_for_writing()
        except (sqlite3.OperationalError, OSError) as error:
            self._unwritable, failure = error, DiskError(error)
        for mode in ("mode=ro", "immutable=1"):  # the first also sees the log, but needs its index beside it
            with contextlib.suppress(sqlite3.OperationalError):
                if (version := self._version(connection := self._connect(mode))) == len(MIGRATIONS):
                    return connection
                if version:
                    raise StartupError(f"{self._path} is from an older Octavo, and must be upgraded. {failure.message}")
        migrate(connection := sqlite3.connect(":memory:", check_same_thread=False), MIGRATIONS)
        return connection

    def _open_for_writing(self) -> sqlite3.Connection:
        os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))  # SQLite's other files take this one's mode
        with contextlib.ExitStack() as on_failure:
            on_failure.callback((connection := self._connect("mode=rw")).close)
            if not self._version(connection):
                connection.execute("PRAGMA auto_vacuum = FULL")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA journal_size_limit = 8388608")
            migrate(connection, MIGRATIONS)
            on_failure.pop_all()
        return connection

    def _connect(self, mode: str) -> sqlite3.Connection:
        return sqlite3.connect(f"{self._path.as_uri()}?{mode}", uri=True, isolation_level=None, check_same_thread=False)

    def _version(self, connection: sqlite3.Connection) -> int:
        version, [application] = version_of(connection), connection.execute("PRAGMA application_id").fetchone()
        if version > len(MIGRATIONS):
            raise StartupError(
                f"{self._path} is from a newer Octavo: its format is {version}, and this one reads up to "
                f"{len(MIGRATIONS)}. It has been left as it is. Upgrade Octavo, or name another data-dir."
            )
        if application != APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StartupError(f"{self._path} is not Octavo's, and has been left as it is. Name another data-dir.")
        return version
