"""Loads many matrices of one shape, such as a layer's experts: read ahead on threads, and laid end to end.

torch's allocator cuts anything from 1 to 10 MiB out of segments of 20, and cannot use what is left of those. With an
allocation for each expert's matrix, that is a tenth of such a model's memory.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import torch

from engine.kernels.weight import Quantized, Unpacked, Weight

_ALIGNMENT = 256  # as `packed_bytes` counts
_THREADS = 4  # more would only wait for the interpreter's lock


class StackMemory:
    """Device memory for matrices that lie end to end. A buffer lives for as long as any matrix in it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rest: torch.Tensor | None = None

    def expect(self, size: int, count: int) -> None:
        """Makes room for a matrix of `size` bytes. If that needs a new buffer, it is made for `count` of them.

        Where later ones turn out smaller, the next stack takes up what they leave.
        """
        if self._rest is None or len(self._rest) < size:
            self._rest = torch.empty(size * count, dtype=torch.uint8, device=self._device)

    def take(self, size: int) -> torch.Tensor:
        """Returns the next bytes of the room that `expect` has made."""
        assert self._rest is not None and size <= len(self._rest)
        taken = self._rest[:size]
        rest = self._rest[-(-size // _ALIGNMENT) * _ALIGNMENT :]
        self._rest = rest if len(rest) else None  # even an empty view would keep the buffer alive
        return taken


def read_ahead(count: int, read: Callable[[int], Unpacked]) -> Iterator[Unpacked]:
    """Yields each matrix in turn with its codes in memory, while threads read the next few. They use no device."""

    def read_whole(index: int) -> Unpacked:
        weight, bias = read(index)
        return Unpacked(list(map(_in_memory, weight)) if isinstance(weight, list) else _in_memory(weight), bias)

    with ThreadPoolExecutor(_THREADS, "reader") as pool:
        pending = deque(pool.submit(read_whole, index) for index in range(min(count, _THREADS)))
        for index in range(count):
            if index + _THREADS < count:
                pending.append(pool.submit(read_whole, index + _THREADS))
            yield pending.popleft().result()


def _in_memory(weight: Weight) -> Weight:
    """Returns the same matrix, with all its pieces read already."""
    if not isinstance(weight, Quantized):
        return weight
    remembered = replace(weight, read=cache(weight.read))
    for start in remembered.starts:
        remembered.piece(start)
    return remembered
