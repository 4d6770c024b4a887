"""The SQLite database in the data folder. One thread does all its work, so the event loop never waits for a disk."""

import asyncio
import contextlib
import errno
import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from config.errors import StartupError
from config.settings import Settings
from server.disk_warning import warn_of_disk
from server.errors import ApiError
from server.store.schema import APPLICATION_ID, MIGRATIONS, READ_ONLY_VIEWS, migrate, version_of

Result = TypeVar("Result")
Work = Callable[[sqlite3.Connection], Result]

_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class DiskError(ApiError):
    """The 507 for a disk that is full or failing. The first one also logs a warning."""

    def __init__(self, cause: Exception) -> None:
        reason = (cause.strerror if isinstance(cause, OSError) else None) or str(cause)
        super().__init__(507, f"The server's disk cannot take this: {reason}.", code="data_dir_failing")
        warn_of_disk(reason)


class Records:
    """The database. Its methods take work as a function of the connection, and run that in its one thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "records")
        self._unwritable: Exception | None = None  # why the database could not be opened for writing
        self._is_unread = False  # an empty database stands in for one that could not even be read
        try:
            self._connection = self._open()
        except sqlite3.DatabaseError as error:
            raise StartupError(f"{path} cannot be read: {error}. Restore it, or name another data-dir.") from None

    @property
    def writable(self) -> bool:
        return self._unwritable is None

    def read_now(self, work: Work[Result]) -> Result:
        """As `read`, but blocks, and a failure stops the server. It is for the server's start."""
        try:
            return self._thread.submit(work, self._connection).result()
        except sqlite3.DatabaseError as error:
            raise StartupError(f"{self._path} cannot be read: {error}. Restore it, or name another data-dir.") from None

    async def read(self, work: Work[Result]) -> Result:
        return await self._run(lambda: work(self._connection))

    async def write(self, work: Work[Result], synced: bool = True) -> Result:
        """Runs the work as one transaction.

        Unless it is `synced`, a loss of power may undo it, though no end of the process can.
        """
        return await self._run(lambda: self._transaction(work, synced))

    def read_blocking(self, work: Work[Result]) -> Result:
        """As `read`, for a thread other than the event loop's."""
        return self._thread.submit(_or_disk_error, lambda: work(self._connection)).result()

    def write_blocking(self, work: Work[Result]) -> Result:
        """As `write`, for a thread other than the event loop's."""
        return self._thread.submit(_or_disk_error, lambda: self._transaction(work, synced=True)).result()

    async def reopen(self) -> None:
        """Tries again to open for writing, and to upgrade, records whose disk was full or read-only."""

        def open_again() -> None:
            self._connection.close()  # first, since closing any descriptor of a file lifts the process's locks on it
            self._connection = self._open()

        # Totals that were begun from an empty stand-in would overwrite the real ones.
        if self._unwritable and not self._is_unread:
            await self._run(open_again)

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()

    async def _run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, _or_disk_error, work))

    def _transaction(self, work: Work[Result], synced: bool) -> Result:
        if self._unwritable:
            raise self._unwritable.with_traceback(None)
        self._connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            return work(self._connection)

    def _open(self) -> sqlite3.Connection:
        """Opens the database for writing or, on a disk that is full or read-only, for reading alone."""
        try:
            connection = self._open_for_writing()
        except (sqlite3.OperationalError, OSError) as error:
            self._unwritable = error
            return self._open_for_reading(DiskError(error))
        self._unwritable = None
        return connection

    def _open_for_reading(self, failure: DiskError) -> sqlite3.Connection:
        """Opens the database in a way that needs no room on the disk.

        It takes no locks, since the folder's own lock keeps other servers out.
        """
        for mode in ("mode=ro&vfs=unix-none", "immutable=1"):  # the first also sees the log, but needs there to be one
            with contextlib.suppress(sqlite3.OperationalError), contextlib.ExitStack() as on_failure:
                connection = self._connect(mode)
                on_failure.callback(connection.close)
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # which keeps the log's index in memory
                connection.execute("PRAGMA temp_store = MEMORY")
                version = self._version(connection)
                if not version:  # it has no tables yet
                    return _empty_database()
                if version < len(MIGRATIONS):
                    if version not in READ_ONLY_VIEWS:
                        raise StartupError(
                            f"{self._path} is from an older Octavo, and must be upgraded. {failure.message}"
                        )
                    connection.executescript(READ_ONLY_VIEWS[version])
                on_failure.pop_all()
                return connection
        self._is_unread = os.path.exists(self._path)
        return _empty_database()

    def _open_for_writing(self) -> sqlite3.Connection:
        os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))  # SQLite's other files take this one's mode
        with contextlib.ExitStack() as on_failure:
            connection = self._connect("mode=rw")
            on_failure.callback(connection.close)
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
        """The version of the database's format. Raises if it is too new, or if the file is not Octavo's."""
        version = version_of(connection)
        [application] = connection.execute("PRAGMA application_id").fetchone()
        if version > len(MIGRATIONS):
            raise StartupError(
                f"{self._path} is from a newer Octavo: its format is {version}, and this one reads up to "
                f"{len(MIGRATIONS)}. It has been left as it is. Upgrade Octavo, or name another data-dir."
            )
        if application != APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise StartupError(f"{self._path} is not Octavo's, and has been left as it is. Name another data-dir.")
        return version


@contextlib.contextmanager
def open_records(settings: Settings) -> Iterator[Records | None]:
    """Locks the data folder for this server alone, and opens its records. Gives None without a `data-dir`."""
    with contextlib.ExitStack() as held:
        if settings.data_dir is None:
            yield None
            return
        folder = Path(settings.data_dir)
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system lifts it, however the process ends
        except BlockingIOError:
            raise StartupError(f"Another server is using the data-dir {folder}. Give each its own.") from None
        except OSError as error:
            if error.errno not in _FULL_OR_READ_ONLY:
                reason = "It is not a folder" if isinstance(error, FileExistsError) else error.strerror
                raise StartupError(f"The data-dir {folder} cannot be used: {reason}.") from None
        yield held.enter_context(contextlib.closing(Records(folder / "octavo.sqlite3")))


def _empty_database() -> sqlite3.Connection:
    """A database in memory with the latest tables, to stand in for one that has none or cannot be read."""
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    migrate(connection, MIGRATIONS)
    return connection


def _or_disk_error(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except (sqlite3.OperationalError, OSError) as error:
        raise DiskError(error) from None
