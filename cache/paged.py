"""The block accounting of whole sequences, across all layer groups."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any

from cache.attention import AttentionTable
from cache.compressed import CompressedTable
from cache.layout import BLOCK_TOKENS, AttentionKind, CacheLayout, CompressedKind, RecurrentKind, RollingKind
from cache.pool import BlockPool
from cache.prefix import Key, extend_hashes
from cache.recurrent import RecurrentTable
from cache.rolling import RollingTable
from cache.table import Copy, Marks, Table

_MANAGERS: dict[type, Callable[[BlockPool, int, Any], Table]] = {
    AttentionKind: AttentionTable,
    RollingKind: RollingTable,
    RecurrentKind: RecurrentTable,
    CompressedKind: CompressedTable,
}


@dataclass(slots=True, eq=False)
class BlockTables:
    """One sequence's part of the cache: a table for each layer group while it runs, and none while it waits."""

    groups: list[Table] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    marks: Marks = field(default_factory=Marks)
    scope: bytes = b""  # only sequences of the same scope find each other's blocks
    contents: dict[int, bytes] = field(default_factory=dict)  # by block, the digests of the images that begin in it
    together: tuple[range, ...] = ()  # positions that depend on one another both ways, so no hit may end among them
    fetching: bool = False  # it runs, but has no tables until its blocks have come from disk

    def hash_upto(self, tokens: list[int], upto: int) -> None:
        """Hashes each further full block within `tokens[:upto]`."""
        extend_hashes(self.hashes, tokens, upto, self.scope, self.contents)

    def last_boundary(self, blocks: int) -> int:
        """The most blocks, up to these, after which a sequence may resume."""
        for positions in reversed(self.together):
            if positions.start < blocks * BLOCK_TOKENS < positions.stop:
                blocks = positions.start // BLOCK_TOKENS
        return blocks

    def blocks(self) -> list[int]:
        """Every block that it holds, tails before heads, which is the order to evict them in."""
        placed = [pair for table in self.groups for pair in table.held()]
        return [block for _, block in sorted(placed, reverse=True)]


class PagedCache:
    """Gives sequences their blocks from the pool, and finds their cached prefixes. It touches no block's bytes."""

    def __init__(self, layout: CacheLayout, pool: BlockPool) -> None:
        self.layout = layout
        self.pool = pool

    def open(self, own: BlockTables, tokens: list[int], reusable: int) -> int:
        """Takes hold of the longest cached prefix within `tokens[:reusable]`, and returns its length."""
        own.hash_upto(tokens, reusable)
        own.groups = self._new_tables()
        hit = self._longest_hit(own, reusable, self.pool.index.keys)
        self._resume(own, hit)
        return hit * BLOCK_TOKENS

    def fetch(self, own: BlockTables) -> bool:
        """Starts to read a longer prefix than `open` found, where a disk has one, and tells whether it has begun.

        The shorter one is then given up.
        """
        return False

    def fetched(self, own: BlockTables) -> bool:
        """Whether the reading has ended, well or not. The sequence is then closed, and must be opened at once."""
        return True

    def has_room(self, own: BlockTables, tokens: int, spare: int) -> bool:
        """Whether the sequence could reach this length now and leave `spare` blocks."""
        return self.pool.has_room(self.layout.peak_blocks(tokens) - len(own.blocks()) + spare)

    def extend(self, own: BlockTables, start: int, end: int, copies: list[Copy], insist: bool = False) -> bool:
        """Makes positions `start` to `end` writable in every group, or changes nothing."""
        if not self.pool.reserve(sum(table.needed(start, end) for table in own.groups), insist):
            return False
        for table in own.groups:
            table.extend(start, end, copies)
        return True

    def use_spare_blocks(self, own: BlockTables, copies: list[Copy]) -> None:
        """Takes blocks for snapshots, which only help later requests, once the step has all that it needs."""
        for table in own.groups:
            table.use_spare_blocks(own.marks, copies)

    def commit(self, own: BlockTables, tokens: list[int], computed: int) -> None:
        """Publishes the first `computed` tokens, and lets go of the blocks that will never be read again."""
        own.hash_upto(tokens, computed)
        for table in own.groups:
            table.commit(own.hashes, computed)

    def fork(self, own: BlockTables) -> BlockTables:
        """Tables for a further choice, which share every block with these."""
        return replace(own, groups=[table.fork() for table in own.groups], hashes=own.hashes.copy(), marks=Marks())

    def close(self, own: BlockTables) -> None:
        """Lets go of all the blocks of a sequence."""
        for block in own.blocks():
            self.pool.release(block)
        own.groups = []

    def reset(self) -> int:
        """Forgets every prefix, and counts the blocks that this frees."""
        return self.pool.drop_cached()

    def _new_tables(self) -> list[Table]:
        return [_MANAGERS[type(group.kind)](self.pool, i, group.kind) for i, group in enumerate(self.layout.groups)]

    def _longest_hit(self, own: BlockTables, reusable: int, known: Container[Key]) -> int:
        """The most blocks after which every group can resume. It marks as the junction the most that any can."""
        hit = max(table.longest_hit(own.hashes, reusable // BLOCK_TOKENS, known) for table in own.groups)
        own.marks = own.marks._replace(junction=hit * BLOCK_TOKENS)
        # A group that can resume at one boundary need not be able to at an earlier one, so ask until all agree.
        while True:
            agreed = own.last_boundary(min(table.longest_hit(own.hashes, hit, known) for table in own.groups))
            if agreed >= hit:
                return hit
            hit = agreed

    def _resume(self, own: BlockTables, hit: int) -> None:
        if hit:
            for table in own.groups:
                table.resume(own.hashes, hit)
