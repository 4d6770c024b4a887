"""Manages the blocks of attention layers."""

from collections.abc import Container, Iterator
from typing import Self

from cache.layout import BLOCK_TOKENS, AttentionKind, blocks_for
from cache.pool import BlockPool
from cache.prefix import Key
from cache.table import Copy, Table
from cache.views import BlockList


class AttentionTable(Table):
    """One sequence's blocks of keys and values. `blocks[i]` holds its block `first + i`."""

    def __init__(self, pool: BlockPool, group: int, kind: AttentionKind) -> None:
        super().__init__(pool, group)
        self._kind = kind
        self._published = 0  # how many of the sequence's blocks have been offered to the prefix index
        self.first = 0
        self.blocks: list[int] = []

    def longest_hit(self, hashes: list[bytes], limit: int, known: Container[Key]) -> int:
        # A hit needs every block of its window, so a missing block rules out each boundary whose window holds it.
        hit = limit
        while True:
            window = range(self._kind.oldest_block(hit * BLOCK_TOKENS), hit)
            missing = next((i for i in window if (self._group, hashes[i]) not in known), None)
            if missing is None:
                return hit
            hit = missing

    def keys_at(self, hashes: list[bytes], blocks: int) -> list[Key]:
        return [(self._group, digest) for digest in hashes[self._kind.oldest_block(blocks * BLOCK_TOKENS) : blocks]]

    def resume(self, hashes: list[bytes], blocks: int) -> None:
        self.first = self._kind.oldest_block(blocks * BLOCK_TOKENS)
        self.blocks = self._share_hit(hashes, blocks)
        self._published = blocks

    def needed(self, start: int, end: int) -> int:
        new_blocks = blocks_for(end) - self.first - len(self.blocks)
        return new_blocks + 1 if self._shares_open_block(start) else new_blocks

    def extend(self, start: int, end: int, copies: list[Copy]) -> None:
        if self._shares_open_block(start):
            self.blocks[-1] = self._private_copy(self.blocks[-1], copies)
        while self.first + len(self.blocks) < blocks_for(end):
            self.blocks.append(self._pool.take())

    def commit(self, hashes: list[bytes], computed: int) -> None:
        for index in range(self._published, computed // BLOCK_TOKENS):
            self._pool.publish((self._group, hashes[index]), self.blocks[index - self.first])
        self._published = computed // BLOCK_TOKENS
        while self.first + len(self.blocks) > blocks_for(computed):  # which held only rejected drafts
            self._pool.release(self.blocks.pop())
        while self.first < self._kind.oldest_block(computed):
            self._pool.release(self.blocks.pop(0))
            self.first += 1

    def held(self) -> Iterator[tuple[int, int]]:
        return enumerate(self.blocks, self.first)

    def view(self) -> BlockList:
        return BlockList(self.first, self.blocks.copy())

    def fork(self) -> Self:
        twin = super().fork()
        twin.blocks = self.blocks.copy()
        return twin

    def _shares_open_block(self, start: int) -> bool:
        """Whether `start` lies within a block that another sequence holds too, which must then be copied."""
        return start % BLOCK_TOKENS != 0 and self._pool.holders(self.blocks[-1]) > 1
