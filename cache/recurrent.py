"""Manages the state of recurrent layers, which lies end to end in as many blocks as it takes.

The state stands at `base`, which no rejected draft can have touched. The raw inputs since then lie beside it, and the
next step replays those that were accepted. A prefix hit needs a snapshot: a copy of it all at a block's boundary.
"""

from collections.abc import Container, Iterator

from cache.layout import BLOCK_TOKENS, RecurrentKind
from cache.pool import BlockPool
from cache.prefix import Key
from cache.table import Copy, Marks, RefusalError, Table
from cache.views import Kept, RecurrentState

# Of the snapshots along its way, a sequence leaves the last two: a next turn may drop the reply's last few tokens.
_TRAIL = 2


class RecurrentTable(Table):
    kept_at_every_boundary = False

    def __init__(self, pool: BlockPool, group: int, kind: RecurrentKind) -> None:
        super().__init__(pool, group)
        self._kind = kind
        self._blocks: tuple[int, ...] = ()
        self._base = self._tokens = 0  # the inputs are held up to `_tokens`
        self._start = self._end = 0  # of the step's window
        self._snapshots: tuple[Kept, ...] = ()  # that the step takes
        self._marks = Marks()
        self._trail: tuple[bytes, ...] = ()  # the hashes of its own snapshots at other places than marks
        self._lasting = 0  # how many it has resumed from or left at marks

    def view(self) -> RecurrentState:
        return RecurrentState(self._start, self._base, (Kept(self._certain, self._blocks), *self._snapshots))

    def longest_hit(self, hashes: list[bytes], limit: int, known: Container[Key]) -> int:
        begun = (i for i in range(limit, 0, -1) if (self._group, hashes[i - 1]) in known)
        return next((i for i in begun if all(key in known for key in self._keys(hashes[i - 1]))), 0)

    def keys_at(self, hashes: list[bytes], blocks: int) -> list[Key]:
        return list(self._keys(hashes[blocks - 1]))

    def resume(self, hashes: list[bytes], blocks: int) -> None:
        self._blocks = tuple(self._share_hit(hashes, blocks))
        self._base = self._tokens = blocks * BLOCK_TOKENS
        self._lasting = 1

    def needed(self, start: int, end: int) -> int:
        if not self._base <= start <= self._tokens:
            raise RefusalError(
                f"it resumes at position {start}, but the recurrent state stands at base {self._base} "
                f"and has the inputs up to tokens {self._tokens}"
            )
        return self._kind.blocks * (not self._blocks or self._pool.holders(self._blocks[0]) > 1)

    def extend(self, start: int, end: int, copies: list[Copy]) -> None:
        self._start, self._end = start, end
        if not self._blocks:
            self._blocks = self._take()
        elif self._pool.holders(self._blocks[0]) > 1:
            self._move(copies)

    def use_spare_blocks(self, marks: Marks, copies: list[Copy]) -> None:
        pool, self._marks = self._pool, marks
        if self._blocks[0] in pool.index:  # the snapshot that we resumed from, and are about to overwrite
            if pool.reserve(self._kind.blocks):
                self._move(copies)
            else:
                for block in self._blocks:
                    pool.index.withdraw(block)
        for position in dict.fromkeys([*marks, self._end - self._end % BLOCK_TOKENS]):
            due = self._start < position <= self._end
            if due and (self._make_room() or position in marks) and pool.reserve(self._kind.blocks):
                self._snapshots += (Kept(position, self._take()),)

    def commit(self, hashes: list[bytes], computed: int) -> None:
        self._base, self._tokens = self._certain, self._end
        for position, blocks in self._snapshots:
            if position <= computed:
                self._publish(hashes[position // BLOCK_TOKENS - 1], blocks, position in self._marks)
            for block in blocks:
                self._pool.release(block)
        self._snapshots = ()
        if len(self._trail) > _TRAIL:  # only now, since the newest might have lain among rejected drafts
            self._shorten_trail()

    def held(self) -> Iterator[tuple[int, int]]:
        for blocks in self._blocks, *(snapshot.blocks for snapshot in self._snapshots):
            yield from ((self._tokens // BLOCK_TOKENS, block) for block in blocks)

    @property
    def _certain(self) -> int:
        """No draft lies before this position of the step's window."""
        return max(self._start + 1, self._end - self._kind.rollback)

    def _keys(self, digest: bytes) -> Iterator[Key]:
        """One for each block. The first is the bare hash, which makes a miss cheap."""
        yield self._group, digest
        yield from ((self._group, digest + piece.to_bytes(4)) for piece in range(1, self._kind.blocks))

    def _publish(self, digest: bytes, blocks: tuple[int, ...], lasting: bool) -> None:
        pool = self._pool
        for key, block in zip(self._keys(digest), blocks, strict=True):
            if lasting:
                pool.publish(key, block)
            else:
                pool.index.publish(key, block, passing=True)
        if lasting:
            self._lasting += 1
        elif any(block in pool.index for block in blocks):
            self._trail += (digest,)

    def _make_room(self) -> bool:
        """Whether one more snapshot fits beside the lasting ones. The trail gives way, since it is worth less."""
        while not self._pool.has_room((1 + self._lasting + len(self._trail)) * self._kind.blocks):
            if not self._trail:
                return False
            self._shorten_trail()
        return True

    def _shorten_trail(self) -> None:
        self._pool.take_back(self._keys(self._trail[0]))
        self._trail = self._trail[1:]

    def _take(self) -> tuple[int, ...]:
        return tuple(self._pool.take() for _ in range(self._kind.blocks))

    def _move(self, copies: list[Copy]) -> None:
        """To blocks of its own. A snapshot that it leaves has been of use, and so stays."""
        sources, self._blocks = self._blocks, self._take()
        copies += zip(sources, self._blocks, strict=True)
        self._pool.index.passing.difference_update(sources)
        for block in sources:
            self._pool.release(block)
