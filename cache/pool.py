"""One pool of equal, reference-counted blocks that grows a slab at a time."""

from collections.abc import Iterable
from typing import Protocol

from cache.prefix import Key, PrefixIndex


class BlockMemory(Protocol):
    """The bytes behind the pool's blocks."""

    def grow(self, blocks: int, insist: bool) -> bool:
        """Commits a slab, or answers that there is no room. With `insist`, only a failed allocation is a no."""


class BlockPool:
    """Hands out block numbers. Each block is held (by one sequence or more), cached (published and idle) or free."""

    def __init__(self, capacity: int | None, slab_blocks: int, memory: BlockMemory) -> None:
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
        """How many blocks are published and idle."""
        return len(self.index.idle)

    @property
    def used(self) -> int:
        """How many blocks are held."""
        return len(self._holders) - len(self._free) - self.cached

    def holders(self, block: int) -> int:
        return self._holders[block]

    def states(self) -> bytes:
        """A byte for each committed block: 0 free, 1 cached, 2 held by one sequence, 3 shared."""
        states = bytearray(len(self._holders))
        for block, holders in enumerate(self._holders):
            if holders:
                states[block] = 2 if holders == 1 else 3
            elif block in self.index:
                states[block] = 1
        return bytes(states)

    def has_room(self, count: int) -> bool:
        """Whether `count` more blocks could be held. A budget is believed, unless the memory has fallen short of it."""
        if self.capacity is None or self._short:
            return self.reserve(count)
        return self.used + count <= self.capacity

    def reserve(self, count: int, insist: bool = False) -> bool:
        """Sees to it that the next `count` calls of `take` succeed, and tells whether they will.

        A bounded pool fills its budget before it evicts. An unbounded one grows only for live sequences.
        """
        evictable = self.cached if self.capacity is None else 0
        while len(self._free) + evictable < count:
            must_grow = len(self._free) + self.cached < count  # and not only to spare the cached blocks
            if not self._grow(insist and must_grow):
                break
        return len(self._free) + self.cached >= count

    def take(self) -> int:
        """Takes hold of a free block, or else of an evicted one. It must have been reserved."""
        block = self._free.pop() if self._free else self.index.evict()
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Adds a holder to a block that is held or cached."""
        if not self._holders[block]:
            del self.index.idle[block]
        self._holders[block] += 1

    def release(self, block: int) -> None:
        """Takes a holder away. Without any, a published block is cached and any other is free."""
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self.index:
            self.index.idle[block] = None
        else:
            self._free.append(block)

    def publish(self, key: Key, block: int) -> None:
        """Puts a block in the prefix index.

        One that was computed again replaces its idle twin, whose age would get the prefix evicted early.
        """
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
        """Frees a cached block."""
        self.index.withdraw(block)
        del self.index.idle[block]
        self._free.append(block)

    def _grow(self, insist: bool) -> bool:
        """Adds a slab, and tells whether the capacity and the memory allowed that."""
        size = len(self._holders)
        blocks = self.slab_blocks if self.capacity is None else min(self.slab_blocks, self.capacity - size)
        self._short = bool(blocks) and not self._memory.grow(blocks, insist)
        if not blocks or self._short:
            return False
        self._holders += [0] * blocks
        self._free[:0] = reversed(range(size, size + blocks))
        self.slabs += 1
        return True
