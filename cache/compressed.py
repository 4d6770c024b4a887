"""Manages the blocks of compressed rows.

A row counts once its whole group is computed and accepted. So a rollback across a group's boundary withdraws the row
by the count alone, and the step that finishes the group again writes over it.

A block spans several of the prefix index's boundaries, and is published under each as it fills. Only the sequence that
filled it may go on in place: any other would write over rows that later boundaries promise.
"""

from collections.abc import Container, Iterator
from typing import Self

from cache.layout import BLOCK_TOKENS, CompressedKind
from cache.pool import BlockPool
from cache.prefix import Key
from cache.table import Copy, Table
from cache.views import BlockList


class CompressedTable(Table):
    """One sequence's blocks of compressed rows."""

    kept_at_every_boundary = False

    def __init__(self, pool: BlockPool, group: int, kind: CompressedKind) -> None:
        super().__init__(pool, group)
        self._kind = kind
        self._boundaries = kind.block_tokens // BLOCK_TOKENS  # in one block
        self._published = 0  # how many boundaries have been offered to the prefix index
        self._borrowed = False  # the last block came from a hit
        self.blocks: list[int] = []

    def longest_hit(self, hashes: list[bytes], limit: int, known: Container[Key]) -> int:
        in_block = self._boundaries
        whole = 0  # the boundary at which the last known full block ends
        while whole + in_block <= limit and (self._group, hashes[whole + in_block - 1]) in known:
            whole += in_block
        within_next = range(min(limit, whole + in_block - 1), whole, -1)
        return next((i for i in within_next if (self._group, hashes[i - 1]) in known), whole)

    def keys_at(self, hashes: list[bytes], blocks: int) -> list[Key]:
        full_block_ends = range(self._boundaries, blocks, self._boundaries)
        return [(self._group, hashes[end - 1]) for end in (*full_block_ends, blocks)]

    def resume(self, hashes: list[bytes], blocks: int) -> None:
        self.blocks = self._share_hit(hashes, blocks)
        self._published = blocks
        self._borrowed = True

    def needed(self, start: int, end: int) -> int:
        new_blocks = self._kind.blocks_for(end) - len(self.blocks)
        return new_blocks + 1 if self._shares_open_block(start) else new_blocks

    def extend(self, start: int, end: int, copies: list[Copy]) -> None:
        if self._shares_open_block(start) or (self._borrowed and start % self._kind.block_tokens):
            self.blocks[-1] = self._private_copy(self.blocks[-1], copies)
            self._published -= self._published % self._boundaries  # the original may have been evicted for it
        self._borrowed = False
        while len(self.blocks) < self._kind.blocks_for(end):
            self.blocks.append(self._pool.take())

    def commit(self, hashes: list[bytes], computed: int) -> None:
        for index in range(self._published, computed // BLOCK_TOKENS):
            self._pool.index.publish((self._group, hashes[index]), self.blocks[index // self._boundaries])
        self._published = computed // BLOCK_TOKENS
        while len(self.blocks) > self._kind.blocks_for(computed):  # which held only rejected drafts
            self._pool.release(self.blocks.pop())

    def held(self) -> Iterator[tuple[int, int]]:
        return ((index * self._boundaries, block) for index, block in enumerate(self.blocks))

    def view(self) -> BlockList:
        return BlockList(0, self.blocks.copy())

    def fork(self) -> Self:
        twin = super().fork()
        twin.blocks = self.blocks.copy()
        return twin

    def _shares_open_block(self, start: int) -> bool:
        """Whether `start` lies within a block that another sequence holds too, which must then be copied."""
        return start % self._kind.block_tokens != 0 and self._pool.holders(self.blocks[-1]) > 1
