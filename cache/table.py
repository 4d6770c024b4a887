"""What the manager of each kind of layer provides: one sequence's blocks in one layer group."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from copy import copy
from typing import ClassVar, NamedTuple, Self

from cache.pool import BlockPool
from cache.prefix import Key
from cache.views import TableView

Copy = tuple[int, int]  # source and target block, to be copied in order before the step runs


class Marks(NamedTuple):
    """The boundaries at which a later sequence is likely to resume, or 0."""

    junction: int = 0  # where this one parts from an earlier one
    turn: int = 0  # shortly before its prompt's end, which a chat's next turn words differently


class RefusalError(Exception):
    """A table cannot serve the chunk that it was asked for. The text gives the figures."""


class Table(ABC):
    """One sequence's blocks in one layer group."""

    kept_at_every_boundary: ClassVar[bool] = True  # on disk, where a boundary then adds the one block under its hash

    def __init__(self, pool: BlockPool, group: int) -> None:
        self._pool = pool
        self._group = group

    @abstractmethod
    def longest_hit(self, hashes: list[bytes], limit: int, known: Container[Key]) -> int:
        """The last block boundary, up to `limit` blocks, at which this group can resume from the known blocks."""

    @abstractmethod
    def keys_at(self, hashes: list[bytes], blocks: int) -> list[Key]:
        """The keys of the blocks that resuming at this boundary needs."""

    @abstractmethod
    def resume(self, hashes: list[bytes], blocks: int) -> None:
        """Takes hold of the cached blocks of a hit."""

    @abstractmethod
    def needed(self, start: int, end: int) -> int:
        """How many blocks `extend` cannot do without. Changes nothing, and may raise RefusalError."""

    @abstractmethod
    def extend(self, start: int, end: int, copies: list[Copy]) -> None:
        """Makes positions `start` to `end` writable. The needed blocks have been reserved."""

    def use_spare_blocks(self, marks: Marks, copies: list[Copy]) -> None:  # noqa: B027
        """Takes blocks that only help later requests, once the step has all that it needs."""

    @abstractmethod
    def commit(self, hashes: list[bytes], computed: int) -> None:
        """Publishes what was computed and accepted, and lets go of what will never be read again."""

    @abstractmethod
    def held(self) -> Iterator[tuple[int, int]]:
        """Each block that is held, as a pair of its place in the sequence and its number."""

    @abstractmethod
    def view(self) -> TableView:
        """What a step needs to know of the table, once it has been extended for that step."""

    def fork(self) -> Self:
        """A table for a further choice, which shares every block until one of the two writes to it."""
        for _, block in self.held():
            self._pool.share(block)
        return copy(self)

    def _share_hit(self, hashes: list[bytes], blocks: int) -> list[int]:
        """Takes hold of the cached blocks that resuming at this boundary needs, and returns them."""
        shared = []
        for block in map(self._pool.index.find, self.keys_at(hashes, blocks)):
            assert block is not None, "resume follows longest_hit"
            self._pool.share(block)
            shared.append(block)
        return shared

    def _private_copy(self, block: int, copies: list[Copy]) -> int:
        """Gives up a block for a copy of it that may be written to.

        A block's only holder needs no spare one: at worst it evicts the original, and so gets that back.
        """
        self._pool.release(block)
        self._pool.reserve(1)  # a bounded pool would rather grow than evict
        target = self._pool.take()
        if target != block:
            copies.append((block, target))
        return target
