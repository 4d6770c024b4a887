"""Which blocks are on disk, and in which order they go. Three threads share it, and none locks it for the disk."""

import threading
from collections import OrderedDict


class Catalog:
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
        """Declines a block that was taken before the latest reset."""
        with self._lock:
            if resets == self.resets:
                self.bytes += size - self._sizes.pop(name, 0)
                self._sizes[name] = size
            return resets == self.resets

    def use(self, name: str) -> bool:
        with self._lock:
            if known := name in self._sizes:
                self._sizes.move_to_end(name)
            return known

    def drop(self, name: str) -> None:
        with self._lock:
            self.bytes -= self._sizes.pop(name, 0)

    def oldest(self) -> str | None:
        with self._lock:
            return next(iter(self._sizes), None)

    def reset(self) -> None:
        with self._lock:
            self._sizes.clear()
            self.bytes, self.resets = 0, self.resets + 1

    def fail(self, reason: str | OSError) -> None:
        self.failure = self.failure or (reason if isinstance(reason, str) else reason.strerror or repr(reason))
