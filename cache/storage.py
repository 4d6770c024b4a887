"""The memory behind the pool's blocks: slabs that never move."""

import contextlib
import mmap
from collections.abc import Callable, Sequence

import numpy as np
import torch

from cache.staging import Staging

_HUGE_PAGE = 2 << 20
_HOST = torch.device("cpu")


def allocate(size: int, huge_pages: bool = True) -> torch.Tensor:
    """Zeroed bytes, on huge pages where the system has them. They take up memory once they are written."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    skip = -whole.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE, skip, size)
    return whole[skip : skip + size]


class SlabStorage:
    """The bytes of one stage's blocks, on one device.

    Kernels find block `i` at `addresses[i]`, so they read across slabs and growing copies nothing.
    """

    def __init__(
        self,
        block_bytes: int,
        may_grow: Callable[[int, int], bool] | None = None,
        device: torch.device = _HOST,
        staging: Staging | None = None,
    ) -> None:
        """`may_grow` is asked with the bytes committed and the bytes to add. `addresses` stays on the host.

        Blocks on a GPU need a `staging` to be copied out and in.
        """
        self.block_bytes = block_bytes
        self._may_grow = may_grow
        self._device = device
        self._staging = staging
        self.blocks: list[torch.Tensor] = []
        self.addresses = torch.empty(0, dtype=torch.int64)

    def grow(self, blocks: int, insist: bool) -> bool:
        """Adds a slab, or answers that there is no room. With `insist`, only a failed allocation is a no."""
        size = blocks * self.block_bytes
        on_host = self._device == _HOST
        may_grow = None if insist else self._may_grow
        if may_grow and not may_grow(len(self.blocks) * self.block_bytes, size):
            return False
        try:
            slab = allocate(size) if on_host else torch.zeros(size, dtype=torch.uint8, device=self._device)
        except (OSError, OverflowError, torch.OutOfMemoryError):
            return False
        # The next look at free memory has to count this slab. Otherwise its pages can wait for their first use,
        # which stalls no step, and lets a sequence that insists take no more than it needs.
        if may_grow and on_host:
            slab[:: mmap.PAGESIZE] = 0
        self.blocks += torch.split(slab, self.block_bytes)
        self.addresses = torch.cat([self.addresses, slab.data_ptr() + torch.arange(0, size, self.block_bytes)])
        return True

    def grow_to(self, blocks: int, insist: bool) -> bool:
        """Adds what it lacks of so many blocks, as `grow` does."""
        missing = blocks - len(self.blocks)
        return missing <= 0 or self.grow(missing, insist)

    def pieces(self, blocks: Sequence[int], offset: int, size: int) -> list[torch.Tensor]:
        """Views of `size` bytes from `offset` on, within blocks that are laid end to end."""
        each = self.block_bytes
        spanned = range(offset // each, -(-(offset + size) // each))
        return [self.blocks[blocks[i]][max(0, offset - i * each) : offset + size - i * each] for i in spanned]

    def copy(self, source: int, target: int) -> None:
        self.blocks[target].copy_(self.blocks[source])

    def wait_for_steps(self) -> None:
        """Returns once the steps that have been launched have run. On the host they have."""
        if self._staging:
            self._staging.wait_for_steps()

    def copy_out(self, block: int, payload: memoryview) -> None:
        """Copies a block into `payload`. This and `copy_in` each serve one other thread, without the GIL."""
        if self._staging:
            self._staging.copy_out(self.blocks[block], payload)
        else:
            np.copyto(np.frombuffer(payload, np.uint8), self.blocks[block].numpy())

    def copy_in(self, block: int, payload: memoryview) -> None:
        if self._staging:
            self._staging.copy_in(self.blocks[block], payload)
        else:
            np.copyto(self.blocks[block].numpy(), np.frombuffer(payload, np.uint8))
