"""Manages the rolling window: a short run of a layer's raw inputs, at one fixed width and anchored at its end.

Row `width - 1` holds position `tokens - 1`. Rows before `base` are padding, and are never read. A rollback moves
nothing: the next step resumes at an earlier position, and writes the window anew.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from cache.layout import BLOCK_TOKENS, RollingKind
from cache.pool import BlockPool
from cache.prefix import Key
from cache.table import Copy, Marks, RefusalError, Table
from cache.views import RollingState


class Promise(NamedTuple):
    """What a rolling window holds: the positions from `base` up to `tokens`. That may be fewer than its width."""

    tokens: int = 0
    base: int = 0

    def check(self, kind: RollingKind, position: int) -> None:
        """Raises RefusalError unless the window has the history that resuming at `position` needs."""
        if self.base < self.tokens - kind.width:
            raise RefusalError(
                f"it promises a run of {self.tokens - self.base} tokens (tokens {self.tokens}, base {self.base}), "
                f"but the rolling window is {kind.width} wide"
            )
        oldest = max(0, position - kind.history)
        if oldest < self.base or position > self.tokens:
            raise RefusalError(
                f"resuming at position {position} needs history from {oldest}, "
                f"but the rolling window holds base {self.base} up to tokens {self.tokens}"
            )

    def after(self, end: int, kind: RollingKind) -> "Promise":
        """What the window holds once a step has come to `end`."""
        return Promise(end, max(self.base, end - kind.width))


class Snapshot(NamedTuple):
    """A block in which a step leaves the history that resuming at `position` needs."""

    block: int
    position: int


class RollingTable(Table):
    """One sequence's rolling window, and any snapshot of it that a step is taking."""

    def __init__(self, pool: BlockPool, group: int, kind: RollingKind) -> None:
        super().__init__(pool, group)
        self._kind = kind
        self._start = self._end = 0  # of the step's chunk
        self.promise = Promise()
        self.block: int | None = None
        self.snapshot: Snapshot | None = None

    def view(self) -> RollingState:
        assert self.block is not None
        promise = self.promise
        return RollingState(self.block, self._kind.width, self._start, promise.tokens, promise.base, self.snapshot)

    def longest_hit(self, hashes: list[bytes], limit: int, known: Container[Key]) -> int:
        return next((i for i in range(limit, 0, -1) if (self._group, hashes[i - 1]) in known), 0)

    def keys_at(self, hashes: list[bytes], blocks: int) -> list[Key]:
        return [(self._group, hashes[blocks - 1])]

    def resume(self, hashes: list[bytes], blocks: int) -> None:
        [self.block] = self._share_hit(hashes, blocks)
        tokens = blocks * BLOCK_TOKENS
        self.promise = Promise(tokens, base=max(0, tokens - self._kind.history))

    def needed(self, start: int, end: int) -> int:
        self.promise.check(self._kind, start)
        has_own_block = self.block is not None and self._pool.holders(self.block) <= 1
        return 0 if has_own_block else 1

    def extend(self, start: int, end: int, copies: list[Copy]) -> None:
        self._start = start
        self._end = end
        if self.block is None:
            self.block = self._pool.take()
        elif self._pool.holders(self.block) > 1:
            self.block = self._private_copy(self.block, copies)

    def use_spare_blocks(self, marks: Marks, copies: list[Copy]) -> None:
        assert self.block is not None
        if self.block in self._pool.index:  # the snapshot that we resumed from, and are about to overwrite
            if self._pool.reserve(1):
                self.block = self._private_copy(self.block, copies)
            else:
                self._pool.index.withdraw(self.block)
        last_boundary = self._end - self._end % BLOCK_TOKENS
        position = marks.junction if self._start < marks.junction <= self._end else last_boundary
        if position > self._start and self._pool.reserve(1):
            self.snapshot = Snapshot(self._pool.take(), position)

    def commit(self, hashes: list[bytes], computed: int) -> None:
        self.promise = self.promise.after(self._end, self._kind)
        snapshot = self.snapshot
        if snapshot is None:
            return
        self.snapshot = None
        if snapshot.position <= computed:
            self._pool.index.publish((self._group, hashes[snapshot.position // BLOCK_TOKENS - 1]), snapshot.block)
        self._pool.release(snapshot.block)

    def held(self) -> Iterator[tuple[int, int]]:
        place = self.promise.tokens // BLOCK_TOKENS
        if self.block is not None:
            yield place, self.block
        if self.snapshot is not None:
            yield place, self.snapshot.block
