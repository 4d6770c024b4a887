"""Reads and packs the pieces of quantized matrices on several threads, while the loader goes on."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from engine.kernels.cpu import _native
from engine.kernels.cpu.device import address
from engine.kernels.weight import Quantized

_MOST_THREADS = 4  # more would only wait for the interpreter's lock


class Packer:
    def __init__(self, device: _native.Device, threads: int) -> None:
        self._device, self._threads = device, min(threads, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "packer")
        self._pending: deque[Future[None]] = deque()

    def add(self, matrix: _native.Matrix, buffer: torch.Tensor, first: int, part: Quantized) -> None:
        """`part` is the matrix's rows from `first` on. `buffer` is its memory, which has to outlast the work."""
        for start in part.starts:
            self.finish(but=2 * self._threads)
            self._pending.append(self._pool.submit(self._pack, matrix, buffer, first, part, start))

    def finish(self, but: int = 0) -> None:
        """Raises what went wrong in reading."""
        while len(self._pending) > but:
            self._pending.popleft().result()

    def _pack(self, matrix: _native.Matrix, _: torch.Tensor, first: int, part: Quantized, start: int) -> None:
        piece = part.piece(start)
        fields = [None if field is None else field.contiguous() for field in piece]
        self._device.pack_codes(matrix, first + start, len(piece.codes), list(map(address, fields)))
