"""Keeps the replicas on the same files: once one has loaded new ones, those that serve the old ones load afresh."""

import asyncio
import contextlib
from typing import Any

from ray.exceptions import RayError

from config.file_stamps import FilesChangedError, FileStamps
from server.background import beside
from server.registry.registry import ModelRegistry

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
        """The count of all loads, and the files of the latest on this node."""
        return self._count, self._files.get(node)


async def follow_loads(models: ModelRegistry, record: Any, node: str) -> None:
    """Reports this replica's loads, and after any other's looks whether its own files are still the current ones.

    A change alone is no reason to stop serving, since the new files may not load. Stamps from another node cannot be
    compared, since its files may be copies.
    """
    reported = None  # the latest load that the record has been told of
    seen = None  # the count of loads at the last look
    while True:
        loaded = models.resident
        assert loaded
        with contextlib.suppress(RayError):  # the actor comes back
            if loaded is not reported:
                await record.add.remote(node, loaded.files)
                reported = loaded
            count, latest = await record.latest.remote(node)
            if count != seen:
                seen = count
                changed = await beside(loaded.files.changed) or loaded.files.differences(latest or loaded.files)
                if changed and not loaded.files_changed:
                    loaded.retire(FilesChangedError(changed))
        await asyncio.sleep(_LOOK_SECONDS)
