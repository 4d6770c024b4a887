"""Matrices for the native CPU kernels: their memory, their packing, and the layers that multiply by them."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy
from itertools import pairwise

import torch

from cache.storage import allocate
from engine.kernels.cpu import _native
from engine.kernels.cpu.device import DTYPES, CpuDevice, address, norm_at
from engine.kernels.interface import UNGATED, Activation, Linear, Norm
from engine.kernels.quantized_format import UNIT
from engine.kernels.weight import Quantized, Weight

# The kernels' numbers for the activations. Both tanh GELUs share one, since a matrix is told apart whether it is gated.
GATES = {None: 0, "silu": 1, "gelu_tanh": 2, "relu2": 3, "clamped_silu": 4, "ungated_gelu": 5, "ungated_gelu_tanh": 2}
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


class Packer:
    """Reads and packs the pieces of quantized matrices on several threads, while the loader goes on."""

    def __init__(self, device: _native.Device, threads: int) -> None:
        self._device = device
        self._threads = min(threads, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "packer")
        self._pending: deque[Future[None]] = deque()

    def add(self, matrix: _native.Matrix, buffer: torch.Tensor, first: int, part: Quantized) -> None:
        """Queues `part` as the matrix's rows from `first` on. `buffer` is its memory, which must outlast the work."""
        for start in part.starts:
            self.finish(leaving=2 * self._threads)
            self._pending.append(self._pool.submit(self._pack, matrix, buffer, first, part, start))

    def finish(self, leaving: int = 0) -> None:
        """Waits until at most `leaving` pieces are pending, and raises whatever went wrong in reading the others."""
        while len(self._pending) > leaving:
            self._pending.popleft().result()

    def _pack(self, matrix: _native.Matrix, _: torch.Tensor, first: int, part: Quantized, start: int) -> None:
        piece = part.piece(start)
        fields = [None if field is None else field.contiguous() for field in piece]
        self._device.pack_codes(matrix, first + start, len(piece.codes), list(map(address, fields)))


class CpuLinear:
    """A `Linear` on the CPU.

    Neighbouring parts in one format become one native matrix, and each of those writes its own columns.
    """

    def __init__(
        self,
        device: CpuDevice,
        arena: WeightArena,
        packer: Packer,
        parts: list[Weight],
        bias: torch.Tensor | None,
        gate: Activation | None,
        bits: int | None,
    ) -> None:
        self._device = device
        self._arena = arena
        self._packer = packer
        activation = None
        if gate in UNGATED:  # it applies to the whole result, and gates nothing
            activation = gate
            gate = None
        total_rows = sum(part.shape[0] for part in parts)
        self._inputs = parts[0].shape[1]
        self.outputs = total_rows // 2 if gate else total_rows
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._buffers: list[torch.Tensor] = []  # that the native matrices point into
        self._matrices: list[tuple[_native.Matrix, int]] = []  # each with the offset of its columns, in bytes
        runs = _runs(parts)
        first = 0
        for run in runs:
            rows = sum(part.shape[0] for part in run)
            # A lone run gates itself. Among several, those of the second half are gated by what the first has written.
            own_gate = gate if len(runs) == 1 else None
            gated_by = gate if len(runs) > 1 and first >= self.outputs else None
            if isinstance(run[0], Quantized):
                self._dtype = self._bits = 0  # its coding says both
            else:
                self._dtype = DTYPES[run[0].dtype]
                self._bits = bits or 0
            matrix = _native.Matrix(
                0 if self._bias is None else self._bias[first:].data_ptr(),
                self._dtype,
                GATES[own_gate],
                self._inputs,
                rows // 2 if own_gate else rows,
                self._bits,
                self.outputs,
                GATES[gated_by],
                GATES[activation],
            )
            self._pack(matrix, run)
            self._matrices.append((matrix, first % self.outputs * 4))
            first += rows

    @property
    def matrices(self) -> list[_native.Matrix]:
        self._packer.finish()
        return [matrix for matrix, _ in self._matrices]

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        self._packer.finish()
        rows = x.shape[0]
        out = self._device.empty(rows, self.outputs) if add_to is None else add_to
        for matrix, offset in self._matrices:
            self._device.linear(matrix, x.data_ptr(), rows, norm_at(norm), out.data_ptr() + offset, add_to is not None)
        return out

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        self._packer.finish()
        [(matrix, _)] = self._matrices
        out = self._device.empty(len(tokens), self._inputs)
        self._device.embed(matrix, tokens.data_ptr(), len(tokens), scale, out.data_ptr())
        return out

    def leading(self, outputs: int) -> "CpuLinear":
        """Returns the first outputs over the same memory. A panel's place does not depend on how many follow it."""
        [(whole, _)] = self._matrices
        part = copy(self)
        matrix = _native.Matrix(0, self._dtype, 0, self._inputs, outputs, self._bits, outputs, 0, 0)
        matrix.coding = whole.coding
        matrix.place(self._buffers[-1].data_ptr())
        part.outputs = outputs
        part._matrices = [(matrix, 0)]
        return part

    def _pack(self, matrix: _native.Matrix, run: list[Weight]) -> None:
        """Gives a native matrix its memory, and fills that. Quantized parts are left to the packer's threads."""
        if isinstance(run[0], Quantized):
            matrix.coding = self._coding(run[0])
        self._buffers.append(self._arena.take(self._device.packed_bytes(matrix)))
        matrix.place(self._buffers[-1].data_ptr())
        self._device.settle(matrix)
        first = 0
        for part in run:
            if isinstance(part, torch.Tensor):
                source = part.contiguous()
                self._device.pack(matrix, source.data_ptr())
                continue
            self._packer.add(matrix, self._buffers[-1], first, part)
            first += part.shape[0]

    def _coding(self, weight: Quantized) -> _native.Coding:
        """Returns a quantized matrix's format as the native kernels take it."""
        form = weight.format
        order = 0
        if weight.order is not None:
            self._buffers.append(weight.order.to(torch.int32, copy=True).contiguous())
            order = self._buffers[-1].data_ptr()
        factors = form.scale, form.offset, form.fine_scale, form.fine_offset
        types = [DTYPES[name and getattr(torch, name)] for name in factors]
        block = form.block or -(-self._inputs // UNIT) * UNIT
        return _native.Coding(form.bits, form.zero, block, form.group, types, form.fp8, form.table, order)


class CpuHeadLinear:
    """A matrix for each head, as one call of the native kernels."""

    def __init__(self, device: CpuDevice, heads: list[Linear], rotary: int, paired: bool) -> None:
        linears = [head for head in heads if isinstance(head, CpuLinear)]
        self._device = device
        self._owned = linears  # the native object points into them
        self._heads = _native.Heads([matrix for head in linears for matrix in head.matrices], rotary, paired)
        self._outputs = len(heads) * (linears[0].outputs + rotary)

    def __call__(self, x: torch.Tensor, rotation: torch.Tensor | None = None) -> torch.Tensor:
        out = self._device.empty(len(x), self._outputs)
        self._device.head_linear(self._heads, x.data_ptr(), len(x), address(rotation), out.data_ptr())
        return out


def _runs(parts: list[Weight]) -> list[list[Weight]]:
    """Groups the parts into runs of neighbours that can be packed as one matrix."""
    runs = [parts[:1]]
    for before, part in pairwise(parts):
        if isinstance(before, Quantized) and isinstance(part, Quantized) and before.stacks_with(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs
