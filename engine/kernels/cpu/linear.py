"""A matrix packed for the native CPU kernels."""

from copy import copy
from itertools import pairwise

import torch

from cache.storage import allocate
from engine.kernels.cpu import _native
from engine.kernels.cpu.device import DTYPES, CpuDevice, norm_at
from engine.kernels.cpu.packer import Packer
from engine.kernels.interface import UNGATED, Activation, Norm
from engine.kernels.quantized_format import UNIT
from engine.kernels.weight import Quantized, Weight

GATES = {None: 0, "silu": 1, "gelu_tanh": 2, "relu2": 3, "clamped_silu": 4, "ungated_gelu": 5, "ungated_gelu_tanh": 2}
_ARENA_BYTES = 256 << 20


class WeightArena:
    """Lays matrices end to end, so that huge pages cover them all and none is left half empty."""

    def __init__(self, huge_pages: bool) -> None:
        """A huge page lies on one node, and can hold several threads' shares."""
        self.used_bytes, self._huge_pages = 0, huge_pages
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        size = -(-size // 64) * 64
        if size > len(self._rest):
            self._rest = allocate(max(size, _ARENA_BYTES), self._huge_pages)
        taken, self._rest = self._rest[:size], self._rest[size:]
        self.used_bytes += size
        return taken


class CpuLinear:
    """Neighbouring parts in one format become one native matrix, and each of those writes its own columns."""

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
        self._device, self._arena, self._packer = device, arena, packer
        activation, gate = (gate, None) if gate in UNGATED else (None, gate)
        self._inputs, self.outputs = parts[0].shape[1], sum(part.shape[0] for part in parts) // (2 if gate else 1)
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._buffers: list[torch.Tensor] = []  # that the native matrices point into
        self._matrices: list[tuple[_native.Matrix, int]] = []  # each with the offset of its columns, in bytes
        runs, first = _runs(parts), 0
        for run in runs:
            rows = sum(part.shape[0] for part in run)
            own_gate, gated_by = (gate, None) if len(runs) == 1 else (None, gate if first >= self.outputs else None)
            shape = self._inputs, rows // (2 if own_gate else 1)
            own_bias = 0 if self._bias is None else self._bias[first:].data_ptr()
            dtype, own_bits = (0, 0) if isinstance(run[0], Quantized) else (DTYPES[run[0].dtype], bits or 0)
            matrix = _native.Matrix(
                own_bias, dtype, GATES[own_gate], *shape, own_bits, self.outputs, GATES[gated_by], GATES[activation]
            )
            self._format = dtype, own_bits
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
        out, ((matrix, _),) = self._device.empty(len(tokens), self._inputs), self._matrices
        self._device.embed(matrix, tokens.data_ptr(), len(tokens), scale, out.data_ptr())
        return out

    def leading(self, outputs: int) -> "CpuLinear":
        """A panel's place does not depend on how many follow it."""
        part, (dtype, bits), ((whole, _),) = copy(self), self._format, self._matrices
        matrix = _native.Matrix(0, dtype, 0, self._inputs, outputs, bits, outputs, 0, 0)
        matrix.coding = whole.coding
        matrix.place(self._buffers[-1].data_ptr())
        part.outputs, part._matrices = outputs, [(matrix, 0)]
        return part

    def _pack(self, matrix: _native.Matrix, run: list[Weight]) -> None:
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
        form, order = weight.format, 0
        if weight.order is not None:
            self._buffers.append(weight.order.to(torch.int32, copy=True).contiguous())
            order = self._buffers[-1].data_ptr()
        factors = form.scale, form.offset, form.fine_scale, form.fine_offset
        types = [DTYPES[name and getattr(torch, name)] for name in factors]
        block = form.block or -(-self._inputs // UNIT) * UNIT
        return _native.Coding(form.bits, form.zero, block, form.group, types, form.fp8, form.table, order)


def _runs(parts: list[Weight]) -> list[list[Weight]]:
    runs = [parts[:1]]
    for before, part in pairwise(parts):
        if isinstance(before, Quantized) and isinstance(part, Quantized) and before.stacks_with(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs
