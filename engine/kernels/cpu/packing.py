"""Packs matrices into the form that the native CPU kernels read, and holds the memory for that."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import torch

from cache.storage import allocate
from engine.kernels.cpu import _native
from engine.kernels.cpu.device import DTYPES, address
from engine.kernels.cpu.linear_layout import LinearLayout, MatrixMaker, RunLayout
from engine.kernels.interface import Activation
from engine.kernels.weight import Quantized, Unpacked, Weight

_ARENA_BYTES = 256 << 20
_MOST_THREADS = 4  # more would only wait for the interpreter's lock


class WeightArena:
    """Lays matrices end to end, so that huge pages cover them all and none is left half empty."""

    def __init__(self, huge_pages: bool) -> None:
        """Uses no huge pages unless asked: one lies on a single node, and can hold several threads' shares."""
        self.used_bytes = 0
        self._huge_pages = huge_pages
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        size = -(-size // 64) * 64
        if size > len(self._rest):
            self._rest = allocate(max(size, _ARENA_BYTES), self._huge_pages)
        taken = self._rest[:size]
        self._rest = self._rest[size:]
        self.used_bytes += size
        return taken


class PackedLinear(NamedTuple):
    """A linear layer in memory. Its buffers are complete once the packer has finished."""

    layout: LinearLayout
    buffers: list[torch.Tensor]


class Packer:
    """Packs matrices. It reads and packs the pieces of quantized ones on several threads, while the loader goes on."""

    def __init__(self, device: _native.Device, threads: int, int16_matrices: bool) -> None:
        self._device = device
        self._threads = min(threads, _MOST_THREADS)
        self._int16_matrices = int16_matrices
        self._pool = ThreadPoolExecutor(self._threads, "packer")
        self._pending: deque[Future[None]] = deque()

    def pack(self, arena: WeightArena, unpacked: Unpacked, gate: Activation | None, bits: int | None) -> PackedLinear:
        """Packs a matrix into the arena. Neighbouring parts in one format become one native matrix."""
        parts = unpacked.weight if isinstance(unpacked.weight, list) else [unpacked.weight]
        floats = {part.dtype for part in parts if isinstance(part, torch.Tensor)}
        if bits is None and self._int16_matrices and floats == {torch.bfloat16}:
            bits = 16
        runs = _runs(parts)
        layout = LinearLayout(
            inputs=parts[0].shape[1],
            activation=gate,
            has_bias=unpacked.bias is not None,
            runs=tuple(_run_layout(run, bits) for run in runs),
        )
        orders = [run[0].order for run in runs if isinstance(run[0], Quantized)]
        small = [order.to(torch.int32, copy=True).contiguous() for order in orders if order is not None]
        if unpacked.bias is not None:
            small.append(unpacked.bias.to(torch.float32, copy=True))

        unplaced = MatrixMaker(layout).matrices([0] * len(runs) + [each.data_ptr() for each in small])
        large = [arena.take(self._device.packed_bytes(matrix)) for matrix in unplaced]
        packed = PackedLinear(layout, large + small)
        for matrix, buffer, run in zip(unplaced, large, runs, strict=True):
            matrix.place(buffer.data_ptr())
            self._fill(matrix, packed, run)
        return packed

    def finish(self, leaving: int = 0) -> None:
        """Waits until at most `leaving` pieces are pending, and raises whatever went wrong in reading the others."""
        while len(self._pending) > leaving:
            self._pending.popleft().result()

    def _fill(self, matrix: _native.Matrix, owner: PackedLinear, run: list[Weight]) -> None:
        """Packs floats at once, and queues the pieces of quantized parts. `owner` must outlast that work."""
        self._device.settle(matrix)
        first = 0
        for part in run:
            if isinstance(part, torch.Tensor):
                source = part.contiguous()
                self._device.pack(matrix, source.data_ptr())
                continue
            for start in part.starts:
                self.finish(leaving=2 * self._threads)
                self._pending.append(self._pool.submit(self._pack_piece, matrix, owner, first, part, start))
            first += part.shape[0]

    def _pack_piece(self, matrix: _native.Matrix, _: PackedLinear, first: int, part: Quantized, start: int) -> None:
        piece = part.piece(start)
        fields = [None if field is None else field.contiguous() for field in piece]
        self._device.pack_codes(matrix, first + start, len(piece.codes), list(map(address, fields)))


def _run_layout(run: list[Weight], bits: int | None) -> RunLayout:
    rows = sum(part.shape[0] for part in run)
    if isinstance(run[0], Quantized):
        return RunLayout(rows=rows, format=run[0].format, has_order=run[0].order is not None)
    return RunLayout(rows=rows, dtype=DTYPES[run[0].dtype], bits=bits or 0)


def _runs(parts: list[Weight]) -> list[list[Weight]]:
    """Groups the parts into runs of neighbours that can be packed as one matrix."""
    runs = [parts[:1]]
    for before, part in pairwise(parts):
        if isinstance(before, Quantized) and isinstance(part, Quantized) and before.stacks_with(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs
