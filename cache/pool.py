"""One pool of equal, reference-counted blocks that grows a slab at a time."""

from collections.abc import Iterable
from typing import Protocol

from cache.prefix import Key, PrefixIndex


class Memory(Protocol):
    def grow(self, blocks: int, insist: bool) -> bool:
        """Commits a slab, or answers that there is no room. With `insist`, only a failed allocation is a no."""


class BlockPool:
    """Each block is held (by one sequence or more), cached (published and idle) or free."""

    def __init__(self, capacity: int | None, slab_blocks: int, memory: Memory) -> None:
        self.capacity = capacity  # None is unbounded
        self.slab_blocks = slab_blocks
        self.slabs = 0
        self.index = PrefixIndex()
        self._memory = memory
        self._holders: list[int] = []
        self._free: list[int] = []
        self._short = False  # the last slab was refused

    @property
    def cached(self) -> int:
        return len(self.index.idle)

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free) - self.cached

    def holders(self, block: int) -> int:
        return self._holders[block]

    def states(self) -> bytes:
        """A byte for each committed block: 0 free, 1 cached, 2 held by one sequence, 3 shared."""
        return bytes(
            min(holders + 1, 3) if holders else block in self.index for block, holders in enumerate(self._holders)
        )

    def has_room(self, count: int) -> bool:
        """Whether `count` more blocks could be held. A budget is believed, unless the memory has fallen short of it."""
        return self.reserve(count) if self.capacity is None or self._short else self.used + count <= self.capacity

    def reserve(self, count: int, insist: bool = False) -> bool:
        """Sees to it that the next `count` calls of `take` succeed.

        A bounded pool fills its budget before it evicts. An unbounded one grows only for live sequences.
        """
        evictable = self.cached if self.capacity is None else 0
        while len(self._free) + evictable < count:
            if not self._grow(insist and len(self._free) + self.cached < count):  # not for the cache's sake
                break
        return len(self._free) + self.cached >= count

    def take(self) -> int:
        block = self._free.pop() if self._free else self.index.evict()
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        if not self._holders[block]:
            del self.index.idle[block]
        self._holders[block] += 1

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self.index:
            self.index.idle[block] = None
        else:
            self._free.append(block)

    def publish(self, key: Key, block: int) -> None:
        """A block that was computed again replaces its idle twin, whose age would get the prefix evicted early."""
        twin = self.index.find(key)
        if twin is not None and not self._holders[twin]:
            self._drop(twin)
        self.index.publish(key, block)

    def take_back(self, keys: Iterable[Key]) -> None:
        """Frees the blocks under these keys that were published in passing, and that nobody has made use of."""
        for block in map(self.index.find, keys):
            if block in self.index.passing and not self._holders[block]:
                self._drop(block)

    def drop_cached(self) -> int:
        """Frees the cached blocks and counts them. Held ones stay with their holders, but nobody else finds them."""
        idle = self.index.clear()
        self._free += idle
        return len(idle)

    def _drop(self, block: int) -> None:
        self.index.withdraw(block)
        del self.index.idle[block]
        self._free.append(block)

    def _grow(self, insist: bool) -> bool:
        size = len(self._holders)
        blocks = self.slab_blocks if self.capacity is None else min(self.slab_blocks, self.capacity - size)
        self._short = bool(blocks) and not self._memory.grow(blocks, insist)
        if not blocks or self._short:
            return False
        self._holders += [0] * blocks
        self._free[:0] = reversed(range(size, size + blocks))
        self.slabs += 1
        return True
