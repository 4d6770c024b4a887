"""Turns a memory budget into a number of blocks and a slab size."""

import re
from dataclasses import dataclass
from typing import Literal

from cache.layout import CacheLayout

Directive = Literal["auto", "bytes", "none"]

PINNED_SLAB_BLOCKS = 32
MAX_DERIVED_SLAB_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Budget:
    """The KV cache's budget, and the blocks that it gives."""

    directive: Directive
    budget_bytes: int | None  # None for `none`
    reserve_bytes: int
    minimum_bytes: int  # the smallest budget that gives a bounded pool
    blocks: int | None  # None is unbounded; never 0, since a pool of zero would hang every request

    @property
    def zero_blocks(self) -> bool:
        """Whether the pool is unbounded only because its budget was too small."""
        return self.budget_bytes is not None and self.blocks is None


@dataclass(frozen=True)
class SlabSize:
    """How many blocks the pool commits at a time, and where that figure comes from."""

    blocks: int
    origin: Literal["derived", "set", "malformed"]  # a malformed setting gives the derived size


def resolve_budget(
    setting: Literal["auto", "none"] | int, room_bytes: int, reserve_bytes: int, layout: CacheLayout
) -> Budget:
    """Works out how many blocks the kv-cache-budget setting gives.

    `room_bytes` is what `auto` takes: the memory that everything else leaves, which may be negative.
    """
    minimum = reserve_bytes + layout.least_blocks * layout.block_bytes
    if setting == "none":
        return Budget("none", budget_bytes=None, reserve_bytes=reserve_bytes, minimum_bytes=minimum, blocks=None)
    size = max(0, room_bytes) if setting == "auto" else setting
    blocks = (size - reserve_bytes) // layout.block_bytes if size >= minimum else None
    directive: Directive = "auto" if setting == "auto" else "bytes"
    return Budget(directive, budget_bytes=size, reserve_bytes=reserve_bytes, minimum_bytes=minimum, blocks=blocks)


def resolve_slab(
    setting: str | None, layout: CacheLayout, context: int, sequences: int, blocks: int | None
) -> SlabSize:
    """Works out the size of a slab from the paged-slab-blocks setting.

    A derived slab is no larger than a full batch at full length, nor than a pool of `blocks`.
    """
    if setting is not None and re.fullmatch(r"\+?[0-9]{1,18}", setting):
        return SlabSize(int(setting) or PINNED_SLAB_BLOCKS, "set")
    derived = min(sequences * layout.peak_blocks(context), MAX_DERIVED_SLAB_BYTES // layout.block_bytes)
    if blocks is not None:
        derived = min(derived, blocks)
    return SlabSize(max(1, derived), "derived" if setting is None else "malformed")
