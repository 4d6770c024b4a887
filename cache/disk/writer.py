"""Writes published blocks to disk, behind the step loop, and deletes the least recently used."""

import shutil
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice

from cache.disk.catalog import Catalog
from cache.disk.files import BlockBuffer, BlockFiles
from cache.prefix import Key, PrefixIndex, Publication
from config.sizes import format_size

_MOST_PENDING = 1 << 18  # keys, for a disk that hangs
_AWAITED_KEYS = 1024  # that one wait for the steps serves
# The lesser of these is left free on the disk, for the server's records.
_SPARED_BYTES = 256 << 20
_SPARED_SHARE = 0.05


class BlockWriter:
    """A thread that writes blocks to disk within a budget.

    It holds no block, so a slow disk costs only what is evicted before its turn.
    """

    def __init__(
        self,
        files: BlockFiles,
        catalog: Catalog,
        budget: int,
        index: PrefixIndex,
        copy_out: Callable[[int, memoryview], None],
        wait_for_steps: Callable[[], None],
        on_idle: Callable[[], object],
    ) -> None:
        self.written = 0  # blocks, since the start
        self._files = files
        self._catalog = catalog
        self._budget = budget
        self._index = index
        self._copy_out = copy_out
        self._wait_for_steps = wait_for_steps
        self._computed: dict[Key, Publication | None] = {}  # as they stood before the last such wait
        self._on_idle = on_idle
        self._pending: OrderedDict[Key, None] = OrderedDict()
        self._busy = True
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="block writer", daemon=True).start()

    @property
    def pending(self) -> int:
        """How many keys wait to be written, counting the one that the thread is busy with."""
        waiting = len(self._pending)
        return waiting + 1 if self._busy else waiting

    def keep(self, keys: Iterable[Key]) -> None:
        """Makes each the most recently used in turn, and writes those that the disk lacks and the memory has."""
        with self._changed:
            for key in keys:
                self._pending[key] = None
                self._pending.move_to_end(key)
            while len(self._pending) > _MOST_PENDING:
                self._pending.popitem(last=False)
            if self._pending:
                self._changed.notify()

    def _run(self) -> None:
        buffer = BlockBuffer(self._files.block_bytes)
        self._try(lambda: self._shrink_to(self._budget))
        while True:
            self._try(lambda: self._keep(self._next(), buffer))

    def _try(self, work: Callable[[], object]) -> None:
        """Does the work, and notes a failure of the disk in the catalog."""
        try:
            work()
        except FileNotFoundError:  # a reset has taken the file from under us
            pass
        except OSError as error:
            self._catalog.fail(error)

    def _next(self) -> Key:
        """Waits for the next key to write."""
        with self._changed:
            if not self._pending:
                self._busy = False
                self._on_idle()
                self._changed.wait_for(lambda: self._pending)
            self._busy = True
            key, _ = self._pending.popitem(last=False)
            return key

    def _keep(self, key: Key, buffer: BlockBuffer) -> None:
        """Marks a block's file as used, or writes it if the disk lacks it and the block is still published."""
        files = self._files
        catalog = self._catalog
        name = files.name(key)
        if catalog.use(name) and files.touch(name):
            return
        catalog.drop(name)
        resets = catalog.resets
        publication = self._index.publication(key)
        if publication is None:
            return
        if self._computed.get(key) is not publication:
            self._await_computing(key, publication)
        self._copy_out(publication.block, buffer.payload)
        was_evicted = self._index.publication(key) is not publication  # while it was copied
        if was_evicted or not self._make_room():
            return
        files.write(name, buffer)
        if not catalog.add(name, files.file_bytes, resets):
            files.delete(name)
        self.written += 1

    def _await_computing(self, key: Key, publication: Publication) -> None:
        """Waits until the device has computed this block, and those that are next in line.

        A wait for each would let only one block be written in each step.
        """
        with self._changed:
            upcoming = list(islice(self._pending, _AWAITED_KEYS))
        self._computed = {each: self._index.publication(each) for each in upcoming} | {key: publication}
        self._wait_for_steps()

    def _make_room(self) -> bool:
        """Deletes files until one more fits, and tells whether it does.

        On a full disk the cache stops growing, and goes on replacing its oldest.
        """
        self._files.make_folder()  # which somebody may have removed
        total, _, free = shutil.disk_usage(self._files.folder)
        most = self._catalog.bytes + free - min(_SPARED_BYTES, int(total * _SPARED_SHARE))
        if total and most < min(self._budget, self._catalog.bytes + self._files.file_bytes):
            self._catalog.fail(f"only {format_size(free)} is free")
            return self._shrink_to(min(self._budget, most) - self._files.file_bytes)
        return self._shrink_to(self._budget - self._files.file_bytes)

    def _shrink_to(self, size: int) -> bool:
        """Deletes the least recently used files until the rest take at most `size`, and tells whether they do."""
        while self._catalog.bytes > size and (oldest := self._catalog.oldest()):
            self._files.delete(oldest)
            self._catalog.drop(oldest)
        return self._catalog.bytes <= size
