"""Which blocks are on disk, and in which order they go. Three threads share it, and none locks it for the disk."""

import threading
from collections import OrderedDict


class Catalog:
    """The names and sizes of the block files, kept in memory so that the step loop never asks the disk."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = OrderedDict(sizes)  # by name, the least recently used first
        self._lock = threading.Lock()
        self.bytes = sum(sizes.values())
        self.resets = 0
        self.failure: str | None = None  # the first thing that went wrong with the disk

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, name: str, size: int, resets: int) -> bool:
        """Lists a file, and tells whether it did. It declines a block that was taken before the latest reset."""
        with self._lock:
            if resets != self.resets:
                return False
            self.bytes += size - self._sizes.pop(name, 0)
            self._sizes[name] = size
            return True

    def use(self, name: str) -> bool:
        """Makes a file the most recently used, and tells whether it is listed."""
        with self._lock:
            if name not in self._sizes:
                return False
            self._sizes.move_to_end(name)
            return True

    def drop(self, name: str) -> None:
        with self._lock:
            self.bytes -= self._sizes.pop(name, 0)

    def oldest(self) -> str | None:
        with self._lock:
            return next(iter(self._sizes), None)

    def reset(self) -> None:
        with self._lock:
            self._sizes.clear()
            self.bytes = 0
            self.resets += 1

    def fail(self, reason: str | OSError) -> None:
        """Notes what went wrong with the disk, unless something has before."""
        if not self.failure:
            self.failure = reason if isinstance(reason, str) else reason.strerror or repr(reason)
