"""A paged cache whose prefixes are also kept on disk. The step loop's thread never waits for that."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from cache.disk.catalog import Catalog
from cache.disk.files import BlockFiles
from cache.disk.keeping import Keeping
from cache.disk.reader import PATIENCE_SECONDS, BlockReader, Fetch
from cache.disk.writer import BlockWriter
from cache.layout import BLOCK_TOKENS, CacheLayout
from cache.paged import BlockTables, PagedCache
from cache.pool import BlockPool
from cache.prefix import Key


class Storage(Protocol):
    def copy_out(self, block: int, payload: memoryview) -> None: ...

    def copy_in(self, block: int, payload: memoryview) -> None: ...


class _Waiting(NamedTuple):
    fetch: Fetch
    held: list[int]  # its targets, and the blocks of the hit that were in memory already


class TieredCache(PagedCache):
    def __init__(
        self,
        layout: CacheLayout,
        pool: BlockPool,
        storage: Storage,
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
        self.writer = BlockWriter(files, self.catalog, budget, pool.index, storage.copy_out, on_written)
        self.reader = BlockReader(files, self.catalog, storage.copy_in)
        self._files, self._most_blocks = files, budget // files.file_bytes
        self._hits: dict[BlockTables, tuple[int, int]] = {}  # of each open sequence: in memory, and with the disk
        self._keeping: dict[BlockTables, Keeping] = {}
        self._waiting: dict[BlockTables, _Waiting] = {}
        self._under_way: list[Fetch] = []

    def __contains__(self, key: object) -> bool:
        """In memory or on disk."""
        assert isinstance(key, tuple)
        return key in self.pool.index.keys or self._on_disk(key)

    def open(self, own: BlockTables, tokens: list[int], reusable: int) -> int:
        hit = further = super().open(own, tokens, reusable) // BLOCK_TOKENS
        if not self.reader.stalled:
            further = self._longest_hit(own, reusable, self)
        self._hits[own] = hit, further
        return hit * BLOCK_TOKENS

    def fetch(self, own: BlockTables) -> bool:
        hit, further = self._hits[own]
        if further <= hit:
            return False
        pool, keys = self.pool, [key for table in own.groups for key in table.keys_at(own.hashes, further)]
        super().close(own)
        held = [block for block in map(pool.index.find, keys) if block is not None]
        for block in held:
            pool.share(block)
        missing = [key for key in keys if key not in pool.index.keys]
        if any(not other.targets.keys().isdisjoint(missing) for other in self._under_way):
            missing = []  # it waits for that one, and then looks again
        if not pool.reserve(len(missing)):
            own.groups = self._new_tables()
            self._resume(own, hit)
            self._release(held)
            return False
        for key in missing:
            self.catalog.use(self._files.name(key))  # or the writer might make room with it
        fetch = Fetch({key: pool.take() for key in missing})
        self._waiting[own], own.fetching = _Waiting(fetch, [*held, *fetch.targets.values()]), True
        self._under_way.append(fetch)
        self.reader.start(fetch)
        return True

    def fetched(self, own: BlockTables) -> bool:
        if self.reader.stalled:
            self.catalog.fail(f"Reading one block took more than {PATIENCE_SECONDS:g} seconds")
            for fetch in self._under_way:
                self.reader.cancel(fetch)
        self._publish_fetched()
        if arrived := self._waiting[own].fetch not in self._under_way:
            self.close(own)
        return arrived

    def commit(self, own: BlockTables, tokens: list[int], computed: int) -> None:
        super().commit(own, tokens, computed)
        if (keeping := self._keeping.get(own)) is None:
            hit, _ = self._hits.get(own, (computed // BLOCK_TOKENS, 0))  # a fork's leader sees to the prompt
            keeping = self._keeping[own] = Keeping(own, hit, self._most_blocks, self, self._on_disk)
        if keys := keeping.after(computed):
            self._keep(keys)

    def close(self, own: BlockTables) -> None:
        self._hits.pop(own, None)
        if keeping := self._keeping.pop(own, None):
            self._keep(keeping.at_end())
        if waiting := self._waiting.pop(own, None):
            self.reader.cancel(waiting.fetch)
            self._publish_fetched()
            self._release(waiting.held)
        own.fetching = False
        super().close(own)

    def reset(self) -> int:
        """The front end deletes the files, since it must also do so while there is no worker."""
        for fetch in self._under_way:
            self.reader.cancel(fetch)
        self._under_way.clear()
        dropped = super().reset()
        self.catalog.reset()
        return dropped

    def _on_disk(self, key: Key) -> bool:
        return self._files.name(key) in self.catalog

    def _keep(self, keys: list[Key]) -> None:
        index = self.pool.index
        if index.passing:  # or they might be taken back before they are written
            index.passing.difference_update(map(index.find, keys))
        self.writer.keep(keys)

    def _publish_fetched(self) -> None:
        for fetch in [each for each in self._under_way if each.done]:
            self._under_way.remove(fetch)
            for key in fetch.loaded:
                self.pool.index.publish(key, fetch.targets[key])

    def _release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self.pool.release(block)
