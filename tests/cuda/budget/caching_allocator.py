"""A model of torch's CUDA caching allocator at its default settings, on one stream. It holds no memory."""

from bisect import bisect_left, insort
from dataclasses import dataclass

MIB = 1 << 20
_UNIT = 512
_LARGEST_SMALL = MIB  # requests up to this have a pool of their own
_SMALL_SEGMENT = 2 * MIB
_SHARED_SEGMENT = 20 * MIB
_OWN_SEGMENT_FROM = 10 * MIB
_SEGMENT_UNIT = 2 * MIB


@dataclass(eq=False)
class Block:
    """A part of a segment, which is what the allocator takes from the driver."""

    address: int
    size: int
    pool: list  # its pool's free blocks, by size and then by address
    free: bool = False
    before: "Block | None" = None  # its neighbours in the segment
    after: "Block | None" = None


class CachingAllocator:
    """Gives a request the smallest free block that fits, split if enough is left, or else a new segment."""

    def __init__(self):
        self.reserved_bytes = 0
        self.peak_bytes = 0  # of those reserved
        self._small = []
        self._large = []
        self._next_address = 0

    def allocate(self, size):
        size = _round_up(size, _UNIT)
        pool = self._small if size <= _LARGEST_SMALL else self._large
        index = bisect_left(pool, (size, 0), key=_rank)
        block = pool.pop(index) if index < len(pool) else self._new_segment(size, pool)
        block.free = False
        left = block.size - size
        if left >= _UNIT if pool is self._small else left > _LARGEST_SMALL:
            rest = Block(block.address + size, left, pool, free=True, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.after = rest
            block.size = size
            insort(pool, rest, key=_rank)
        return block

    def free(self, block):
        """Returns the block to its pool, merged with any free neighbours."""
        if block.after and block.after.free:
            block.pool.remove(block.after)
            _absorb_next(block)
        if block.before and block.before.free:
            block = block.before
            block.pool.remove(block)
            _absorb_next(block)
        block.free = True
        insort(block.pool, block, key=_rank)

    def empty_cache(self):
        """Returns to the driver the segments of which nothing is in use."""
        for pool in (self._small, self._large):
            self.reserved_bytes -= sum(block.size for block in pool if not (block.before or block.after))
            pool[:] = [block for block in pool if block.before or block.after]

    def _new_segment(self, size, pool):
        if size <= _LARGEST_SMALL:
            size = _SMALL_SEGMENT
        elif size < _OWN_SEGMENT_FROM:
            size = _SHARED_SEGMENT
        else:
            size = _round_up(size, _SEGMENT_UNIT)
        block = Block(self._next_address, size, pool)
        self._next_address += size
        self.reserved_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.reserved_bytes)
        return block


def _absorb_next(block):
    block.size += block.after.size
    block.after = block.after.after
    if block.after:
        block.after.before = block


def _rank(block):
    return block.size, block.address


def _round_up(size, unit):
    return -(-size // unit) * unit
