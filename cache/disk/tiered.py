"""A paged cache whose prefixes are also kept on disk. The step loop's thread never waits for that."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from cache.disk.catalog import Catalog
from cache.disk.files import BlockFiles
from cache.disk.reader import PATIENCE_SECONDS, BlockReader, Fetch
from cache.disk.selection import DiskSelection
from cache.disk.writer import BlockWriter
from cache.layout import BLOCK_TOKENS, CacheLayout
from cache.paged import BlockTables, PagedCache
from cache.pool import BlockPool
from cache.prefix import Key


class BlockCopier(Protocol):
    """Copies a block's bytes between the pool and a buffer, from any thread.

    A GPU may still be running a step that writes a published block, or that uses a free one. So a copy has to follow a
    `wait_for_steps` that began after the block was published or taken.
    """

    def wait_for_steps(self) -> None: ...

    def copy_out(self, block: int, payload: memoryview) -> None: ...

    def copy_in(self, block: int, payload: memoryview) -> None: ...


class _Hit(NamedTuple):
    """The length of a sequence's cached prefix, in blocks."""

    in_memory: int
    with_disk: int


class _Waiting(NamedTuple):
    """What a sequence holds while its blocks come from disk."""

    fetch: Fetch
    held: list[int]  # its targets, and the blocks of the hit that were in memory already


class TieredCache(PagedCache):
    """A paged cache that writes its prefixes to disk, and reads back those that the memory has lost."""

    def __init__(
        self,
        layout: CacheLayout,
        pool: BlockPool,
        storage: BlockCopier,
        files: BlockFiles,
        budget: int,
        on_written: Callable[[], object],
    ) -> None:
        """Another thread calls `on_written` whenever nothing is left to write."""
        super().__init__(layout, pool)
        try:
            self.catalog = Catalog(files.scan())
        except OSError as error:
            self.catalog = Catalog({})
            self.catalog.fail(error)
        self.writer = BlockWriter(
            files,
            self.catalog,
            budget,
            pool.index,
            copy_out=storage.copy_out,
            wait_for_steps=storage.wait_for_steps,
            on_idle=on_written,
        )
        self.reader = BlockReader(files, self.catalog, storage.copy_in, storage.wait_for_steps)
        self._files = files
        self._most_blocks = budget // files.file_bytes
        self._hits: dict[BlockTables, _Hit] = {}  # of each open sequence
        self._selections: dict[BlockTables, DiskSelection] = {}
        self._waiting: dict[BlockTables, _Waiting] = {}
        self._under_way: list[Fetch] = []

    def __contains__(self, key: object) -> bool:
        """Whether the block under this key is in memory or on disk."""
        assert isinstance(key, tuple)
        return key in self.pool.index.keys or self._on_disk(key)

    def open(self, own: BlockTables, tokens: list[int], reusable: int) -> int:
        in_memory = super().open(own, tokens, reusable) // BLOCK_TOKENS
        with_disk = in_memory if self.reader.stalled else self._longest_hit(own, reusable, self)
        self._hits[own] = _Hit(in_memory, with_disk)
        return in_memory * BLOCK_TOKENS

    def fetch(self, own: BlockTables) -> bool:
        hit = self._hits[own]
        if hit.with_disk <= hit.in_memory:
            return False
        pool = self.pool
        keys = [key for table in own.groups for key in table.keys_at(own.hashes, hit.with_disk)]
        super().close(own)
        held = [block for block in map(pool.index.find, keys) if block is not None]
        for block in held:
            pool.share(block)
        missing = [key for key in keys if key not in pool.index.keys]
        if any(not other.targets.keys().isdisjoint(missing) for other in self._under_way):
            missing = []  # it waits for that one, and then looks again
        if not pool.reserve(len(missing)):
            own.groups = self._new_tables()
            self._resume(own, hit.in_memory)
            self._release(held)
            return False
        for key in missing:
            self.catalog.use(self._files.name(key))  # or the writer might make room with it
        fetch = Fetch({key: pool.take() for key in missing})
        self._waiting[own] = _Waiting(fetch, [*held, *fetch.targets.values()])
        own.fetching = True
        self._under_way.append(fetch)
        self.reader.start(fetch)
        return True

    def fetched(self, own: BlockTables) -> bool:
        if self.reader.stalled:
            self.catalog.fail(f"Reading one block took more than {PATIENCE_SECONDS:g} seconds")
            for fetch in self._under_way:
                self.reader.cancel(fetch)
        self._publish_fetched()
        if self._waiting[own].fetch in self._under_way:
            return False
        self.close(own)
        return True

    def commit(self, own: BlockTables, tokens: list[int], computed: int) -> None:
        super().commit(own, tokens, computed)
        selection = self._selections.get(own)
        if selection is None:
            # A fork was never opened, and its leader sees to the prompt.
            hit = self._hits[own].in_memory if own in self._hits else computed // BLOCK_TOKENS
            selection = self._selections[own] = DiskSelection(own, hit, self._most_blocks, self, self._on_disk)
        if keys := selection.after(computed):
            self._keep(keys)

    def close(self, own: BlockTables) -> None:
        self._hits.pop(own, None)
        if selection := self._selections.pop(own, None):
            self._keep(selection.at_end())
        if waiting := self._waiting.pop(own, None):
            self.reader.cancel(waiting.fetch)
            self._publish_fetched()
            self._release(waiting.held)
        own.fetching = False
        super().close(own)

    def reset(self) -> int:
        """Forgets every prefix, in memory and on disk.

        The front end deletes the files, since it must also do so while there is no worker.
        """
        for fetch in self._under_way:
            self.reader.cancel(fetch)
        self._under_way.clear()
        dropped = super().reset()
        self.catalog.reset()
        return dropped

    def _on_disk(self, key: Key) -> bool:
        return self._files.name(key) in self.catalog

    def _keep(self, keys: list[Key]) -> None:
        """Hands keys to the writer."""
        index = self.pool.index
        if index.passing:  # or they might be taken back before they are written
            index.passing.difference_update(map(index.find, keys))
        self.writer.keep(keys)

    def _publish_fetched(self) -> None:
        """Puts the blocks of every fetch that has ended in the prefix index."""
        for fetch in [each for each in self._under_way if each.done]:
            self._under_way.remove(fetch)
            for key in fetch.loaded:
                self.pool.index.publish(key, fetch.targets[key])

    def _release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self.pool.release(block)
