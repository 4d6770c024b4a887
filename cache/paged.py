"""The block accounting of whole sequences, across all layer groups."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cache.attention import AttentionTable
from cache.compressed import CompressedTable
from cache.layout import BLOCK_TOKENS, AttentionKind, CacheLayout, CompressedKind, RollingKind
from cache.pool import BlockPool
from cache.prefix import extend_hashes
from cache.rolling import RollingTable
from cache.table import Copy, Table

_MANAGERS: dict[type, Callable[[BlockPool, int, Any], Table]] = {
    AttentionKind: AttentionTable,
    RollingKind: RollingTable,
    CompressedKind: CompressedTable,
}


@dataclass(slots=True)
class Holding:
    """One sequence's part of the cache: a table for each layer group while it runs, and none while it waits."""

    tables: list[Table] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    junction: int = 0  # where it parts from an earlier sequence, and so where a later one is likely to resume
    scope: bytes = b""  # only sequences of the same scope find each other's blocks

    def blocks(self) -> list[int]:
        """Tails before heads, which is the order to evict them in."""
        return [block for _, block in sorted((pair for table in self.tables for pair in table.held()), reverse=True)]


class PagedCache:
    def __init__(self, layout: CacheLayout, pool: BlockPool) -> None:
        self.layout = layout
        self.pool = pool

    def open(self, holding: Holding, tokens: list[int], reusable: int) -> int:
        """Takes hold of the longest cached prefix within `tokens[:reusable]`, and returns its length."""
        extend_hashes(holding.hashes, tokens, reusable, holding.scope)
        holding.tables = [_MANAGERS[type(g.kind)](self.pool, i, g.kind) for i, g in enumerate(self.layout.groups)]
        hit = max(table.longest_hit(holding.hashes, reusable // BLOCK_TOKENS) for table in holding.tables)
        holding.junction = hit * BLOCK_TOKENS
        # A group that can resume at one boundary need not be able to at an earlier one, so ask until all agree.
        while (agreed := min(table.longest_hit(holding.hashes, hit) for table in holding.tables)) < hit:
            hit = agreed
        if hit:
            for table in holding.tables:
                table.resume(holding.hashes, hit)
        return hit * BLOCK_TOKENS

    def has_room(self, holding: Holding, tokens: int, spare: int) -> bool:
        """Whether the sequence could reach this length now and leave `spare` blocks."""
        return self.pool.has_room(self.layout.peak_blocks(tokens) - len(holding.blocks()) + spare)

    def extend(self, holding: Holding, start: int, end: int, copies: list[Copy], insist: bool = False) -> bool:
        """Makes positions `start` to `end` writable in every group, or changes nothing."""
        if not self.pool.reserve(sum(table.needed(start, end) for table in holding.tables), insist):
            return False
        for table in holding.tables:
            table.extend(start, end, copies)
        return True

    def use_spare_blocks(self, holding: Holding, copies: list[Copy]) -> None:
        for table in holding.tables:
            table.use_spare_blocks(holding.junction, copies)

    def commit(self, holding: Holding, tokens: list[int], computed: int) -> None:
        extend_hashes(holding.hashes, tokens, computed, holding.scope)
        for table in holding.tables:
            table.commit(holding.hashes, computed)

    def fork(self, holding: Holding) -> Holding:
        return Holding([table.fork() for table in holding.tables], holding.hashes.copy(), scope=holding.scope)

    def close(self, holding: Holding) -> None:
        for block in holding.blocks():
            self.pool.release(block)
        holding.tables = []
