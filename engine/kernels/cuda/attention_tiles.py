"""The tiles for which the attention kernel is compiled. Needs no torch.

A layer has at most two tilings on a card: a narrow one for decoding, and a wide one for prompts. They agree in all that
touches a row's bits, which is the keys in a tile and the instruction that multiplies it.
"""

from dataclasses import dataclass

from engine.kernels.cuda.workspace import NARROW_TILE, WIDE_TILE

# These multiply 64 rows with another instruction than 16, so decoding takes 64 too. Their tensor cores can spare that.
_WARP_GROUP_ARCHITECTURES = (9, 10)
_MERGED_FLOATS = 16 << 10  # loaded at once, into registers
_REGISTERS = 64 << 10  # of a multiprocessor


@dataclass(frozen=True)
class Tiling:
    """How the kernel takes a layer's queries and keys."""

    rows: int
    keys: int
    warps: int
    stages: int  # of reading ahead. With 3, a block's address is read a tile before its keys.
    resident: int  # programs for which a multiprocessor has the registers and the shared memory
    merged_rows: int
    merged_parts: int  # that are loaded at once

    @property
    def registers(self) -> int:
        """The most that a thread may have, so that all the resident programs fit."""
        return min(255, _REGISTERS // (32 * self.warps * self.resident) // 8 * 8)


def tiling(capability: tuple[int, int], size: int, group: int, cache_bytes: int, wide: bool) -> Tiling:
    """Returns the tiling for values that are padded to `size`, with `cache_bytes` for each number.

    With `wide`, some span has more query rows than a narrow tile.
    """
    merged_rows = min(NARROW_TILE, max(4, 1 << (group - 1).bit_length()))
    merged_parts = min(16, _MERGED_FLOATS // (merged_rows * size))

    def tiles(rows: int, keys: int, warps: int, stages: int, resident: int) -> Tiling:
        return Tiling(rows, keys, warps, stages, resident, merged_rows, merged_parts)

    if cache_bytes == 4:  # float32 is multiplied without tensor cores, so more rows would gain little
        if size <= 128:
            return tiles(rows=NARROW_TILE, keys=min(64, 4096 // size), warps=4, stages=3, resident=2)
        return tiles(rows=NARROW_TILE, keys=16, warps=8, stages=3 if size <= 256 else 1, resident=1)

    if capability[0] in _WARP_GROUP_ARCHITECTURES:
        if size <= 128:
            return tiles(rows=WIDE_TILE, keys=64, warps=4, stages=3, resident=2)
        if size <= 256:
            return tiles(rows=WIDE_TILE, keys=64, warps=8, stages=3, resident=1)
        # The sums of 64 such rows would spill, so every step takes 32, and the instruction for few rows.
        return tiles(rows=2 * NARROW_TILE, keys=32, warps=8, stages=5, resident=1)

    # The others' tiles fit in a consumer card's 100 KiB. In a wide one, every warp has scores of its own.
    if size <= 128:
        keys = 64 if size <= 64 else 32
        if wide:
            return tiles(rows=WIDE_TILE, keys=keys, warps=4, stages=3, resident=2)
        return tiles(rows=NARROW_TILE, keys=keys, warps=4, stages=3, resident=2 if cache_bytes == 1 else 3)
    if size <= 256:
        if wide:
            return tiles(rows=2 * NARROW_TILE, keys=16, warps=4, stages=3, resident=2)
        return tiles(rows=NARROW_TILE, keys=16, warps=4, stages=3, resident=3)
    return tiles(rows=2 * NARROW_TILE, keys=32, warps=8, stages=2, resident=1)
