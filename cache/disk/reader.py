"""Reads blocks from disk into the pool, beside the step loop."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from cache.disk.catalog import Catalog
from cache.disk.files import BlockBuffer, BlockFiles
from cache.prefix import Key

PATIENCE_SECONDS = 10.0  # for one block


@dataclass(eq=False)
class Fetch:
    """The blocks that one sequence waits for."""

    targets: dict[Key, int]
    loaded: list[Key] = field(default_factory=list)
    done: bool = False  # no target will be written to any more


class BlockReader:
    """A thread that reads the blocks of each fetch into the pool. Fetches end in the order of their starts."""

    def __init__(
        self,
        files: BlockFiles,
        catalog: Catalog,
        copy_in: Callable[[int, memoryview], None],
        wait_for_steps: Callable[[], None],
    ) -> None:
        self.read = 0  # blocks, since the start
        self._files = files
        self._catalog = catalog
        self._copy_in = copy_in
        self._wait_for_steps = wait_for_steps
        self._fetches = queue.SimpleQueue[Fetch]()
        self._copying = threading.Lock()
        self._ended = threading.Event()
        self._reading_since: float | None = None
        threading.Thread(target=self._run, name="block reader", daemon=True).start()

    @property
    def stalled(self) -> bool:
        """Whether reading one block is taking too long."""
        since = self._reading_since
        return since is not None and time.monotonic() - since > PATIENCE_SECONDS

    def start(self, fetch: Fetch) -> None:
        self._fetches.put(fetch)

    def cancel(self, fetch: Fetch) -> None:
        """Ends a fetch. It waits at most for one copy within memory, and never for the disk or a step."""
        with self._copying:
            fetch.done = True

    def wait(self, seconds: float) -> None:
        """Waits, at most this long, until a fetch has ended since the last wait."""
        self._ended.wait(seconds)
        self._ended.clear()

    def _run(self) -> None:
        buffer = BlockBuffer(self._files.block_bytes)
        while True:
            fetch = self._fetches.get()
            if damaged := self._load(fetch, buffer):
                message = f"{damaged} of a prompt's blocks on disk were damaged, so they are computed again."
                structlog.get_logger().warning("disk_blocks_damaged", message=message, blocks=damaged)
            fetch.done = True
            self._ended.set()

    def _load(self, fetch: Fetch, buffer: BlockBuffer) -> int:
        """Loads the blocks of a fetch, and counts the damaged ones.

        It goes on past a bad file, so that all of them are written anew.
        """
        damaged = 0
        self._wait_for_steps()  # which may still use the targets for their last holders
        for key, block in fetch.targets.items():
            if fetch.done:
                break
            sound = self._read(self._files.name(key), buffer)
            if sound is False:
                damaged += 1
            with self._copying:
                if sound and not fetch.done:
                    self._copy_in(block, buffer.payload)
                    fetch.loaded.append(key)
                    self.read += 1
        return damaged

    def _read(self, name: str, buffer: BlockBuffer) -> bool | None:
        """Reads one file, and deletes it unless it is sound. Returns whether it is, or None if it could not be read."""
        self._reading_since = time.monotonic()
        sound = None
        try:
            sound = self._files.read(name, buffer)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._catalog.fail(error)
        if not sound:
            with contextlib.suppress(OSError):
                self._files.delete(name)
            self._catalog.drop(name)
        self._reading_since = None
        return sound
