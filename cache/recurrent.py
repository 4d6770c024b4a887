"""Manages the state of recurrent layers, which lies end to end in as many blocks as it takes.

The state stands at `base`, which no rejected draft can have touched. The raw inputs since then lie beside it, and the
next step replays those that were accepted. A prefix hit needs a snapshot: a copy of it all at a block's boundary.
"""

from collections.abc import Container, Iterator

from cache.layout import BLOCK_TOKENS, RecurrentKind
from cache.pool import BlockPool
from cache.prefix import Key
from cache.table import Copy, Marks, RefusalError, Table
from cache.views import KeptState, RecurrentState

# A sequence's trail is the snapshots that it takes along its way. It leaves the last two of them, since a next turn may
# drop the reply's last few tokens.
_TRAIL = 2


class RecurrentTable(Table):
    """One sequence's recurrent state, and the snapshots of it that a step is taking."""

    kept_at_every_boundary = False

    def __init__(self, pool: BlockPool, group: int, kind: RecurrentKind) -> None:
        super().__init__(pool, group)
        self._kind = kind
        self._blocks: tuple[int, ...] = ()
        self._base = 0  # the position at which the state stands
        self._tokens = 0  # the inputs are held up to here
        self._start = self._end = 0  # of the step's chunk
        self._snapshots: tuple[KeptState, ...] = ()  # that the step takes
        self._marks = Marks()
        self._trail: tuple[bytes, ...] = ()  # the hashes of its own snapshots at other places than marks
        self._lasting = 0  # how many snapshots it has resumed from or left at marks

    def view(self) -> RecurrentState:
        own = KeptState(self._certain, self._blocks)
        return RecurrentState(self._start, self._base, (own, *self._snapshots))

    def longest_hit(self, hashes: list[bytes], limit: int, known: Container[Key]) -> int:
        for boundary in range(limit, 0, -1):
            digest = hashes[boundary - 1]
            if (self._group, digest) in known and all(key in known for key in self._keys(digest)):
                return boundary
        return 0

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
        has_own_blocks = self._blocks and self._pool.holders(self._blocks[0]) <= 1
        return 0 if has_own_blocks else self._kind.blocks

    def extend(self, start: int, end: int, copies: list[Copy]) -> None:
        self._start = start
        self._end = end
        if not self._blocks:
            self._blocks = self._take()
        elif self._pool.holders(self._blocks[0]) > 1:
            self._move(copies)

    def use_spare_blocks(self, marks: Marks, copies: list[Copy]) -> None:
        self._marks = marks
        pool = self._pool
        if self._blocks[0] in pool.index:  # the snapshot that we resumed from, and are about to overwrite
            if pool.reserve(self._kind.blocks):
                self._move(copies)
            else:
                for block in self._blocks:
                    pool.index.withdraw(block)
        last_boundary = self._end - self._end % BLOCK_TOKENS
        for position in dict.fromkeys([marks.junction, marks.turn, last_boundary]):
            if not self._start < position <= self._end:
                continue
            is_wanted = self._make_room() or position in marks  # at a mark, even if that evicts another
            if is_wanted and pool.reserve(self._kind.blocks):
                self._snapshots += (KeptState(position, self._take()),)

    def commit(self, hashes: list[bytes], computed: int) -> None:
        self._base = self._certain
        self._tokens = self._end
        for snapshot in self._snapshots:
            if snapshot.position <= computed:
                digest = hashes[snapshot.position // BLOCK_TOKENS - 1]
                self._publish(digest, snapshot.blocks, lasting=snapshot.position in self._marks)
            for block in snapshot.blocks:
                self._pool.release(block)
        self._snapshots = ()
        if len(self._trail) > _TRAIL:  # only now, since the newest might have lain among rejected drafts
            self._shorten_trail()

    def held(self) -> Iterator[tuple[int, int]]:
        place = self._tokens // BLOCK_TOKENS
        for block in self._blocks:
            yield place, block
        for snapshot in self._snapshots:
            for block in snapshot.blocks:
                yield place, block

    @property
    def _certain(self) -> int:
        """The position in the step's chunk before which no draft lies, and at which the state is left."""
        return max(self._start + 1, self._end - self._kind.rollback)

    def _keys(self, digest: bytes) -> Iterator[Key]:
        """The keys of a snapshot, one for each block. The first is the bare hash, which makes a miss cheap."""
        yield self._group, digest
        yield from ((self._group, digest + piece.to_bytes(4)) for piece in range(1, self._kind.blocks))

    def _publish(self, digest: bytes, blocks: tuple[int, ...], lasting: bool) -> None:
        """Offers a snapshot to the prefix index: for good if it is `lasting`, and otherwise as part of the trail."""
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
        """Shortens the trail, which is worth less, until one more snapshot fits. Tells whether it then does."""
        while not self._pool.has_room((1 + self._lasting + len(self._trail)) * self._kind.blocks):
            if not self._trail:
                return False
            self._shorten_trail()
        return True

    def _shorten_trail(self) -> None:
        """Takes back the trail's oldest snapshot."""
        self._pool.take_back(self._keys(self._trail[0]))
        self._trail = self._trail[1:]

    def _take(self) -> tuple[int, ...]:
        """Takes the blocks of one state from the pool."""
        return tuple(self._pool.take() for _ in range(self._kind.blocks))

    def _move(self, copies: list[Copy]) -> None:
        """Moves the state to blocks of its own. A snapshot that it leaves has been of use, and so stays."""
        sources = self._blocks
        self._blocks = self._take()
        copies += zip(sources, self._blocks, strict=True)
        self._pool.index.passing.difference_update(sources)
        for block in sources:
            self._pool.release(block)
