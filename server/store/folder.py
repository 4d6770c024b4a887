"""Claims the data folder for this server alone, and opens its records."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from config.errors import StartupError
from config.settings import Settings
from server.store.records import Records

_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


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
