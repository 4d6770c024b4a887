"""Keeps the replicas on the same files: once one has loaded new ones, those that serve the old ones load afresh."""

import asyncio
import contextlib
from typing import Any

from ray.exceptions import RayError

from config.file_stamps import FilesChangedError, FileStamps
from server.background import beside
from server.startup.reloading import ReloadingApp

LOADS = "loads"  # the actor's name
_LOOK_SECONDS = 1


class LoadRecord:
    """The actor. It counts the replicas' loads, and keeps the files of each node's latest."""

    def __init__(self) -> None:
        self._count = 0
        self._files: dict[str, FileStamps] = {}

    def add(self, node: str, files: FileStamps) -> None:
        self._count += 1
        self._files[node] = files

    def latest(self, node: str) -> tuple[int, FileStamps | None]:
        return self._count, self._files.get(node)


async def follow_loads(app: ReloadingApp, record: Any, node: str) -> None:
    """Reports this replica's loads, and after any other's looks whether its own files are still the current ones.

    A change alone is no reason to stop serving, since the new files may not load. Stamps from another node cannot be
    compared, since its files may be copies.
    """
    reported, seen = None, None
    while True:
        served = app.current
        with contextlib.suppress(RayError):  # the actor comes back
            if served is not reported:
                await record.add.remote(node, served.files)
                reported = served
            count, latest = await record.latest.remote(node)
            if count != seen:
                seen = count
                changed = await beside(served.files.changed) or served.files.differences(latest or served.files)
                if changed and not served.files_changed:
                    served.retire(FilesChangedError(changed))
        await asyncio.sleep(_LOOK_SECONDS)
