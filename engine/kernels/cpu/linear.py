"""The layers that multiply by packed matrices on the CPU, whether those lie in memory or in a mapped file."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from msgspec.structs import replace

from engine.kernels.cpu import _native
from engine.kernels.cpu.device import CpuDevice, address, norm_at
from engine.kernels.cpu.linear_layout import MatrixMaker
from engine.kernels.interface import Linear, Norm


class Located(NamedTuple):
    """A packed linear layer that is ready to be read: its layout, and the address of each of its buffers."""

    maker: MatrixMaker
    addresses: list[int]


class CpuLinear:
    """A `Linear` on the CPU. Each of its native matrices writes its own columns."""

    def __init__(self, device: CpuDevice, locate: Callable[[], Located]) -> None:
        """`locate` is called on the first use, and keeps the buffers alive.

        That is when the packer must have finished, or a file's bytes are checked.
        """
        self._device = device
        self._locate = locate

    @cached_property
    def outputs(self) -> int:
        return self._located.maker.layout.outputs

    @cached_property
    def matrices(self) -> list[_native.Matrix]:
        return self._located.maker.matrices(self._located.addresses)

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.shape[0]
        out = self._device.empty(rows, self.outputs) if add_to is None else add_to
        for matrix, offset in self._matrices_and_offsets:
            self._device.linear(matrix, x.data_ptr(), rows, norm_at(norm), out.data_ptr() + offset, add_to is not None)
        return out

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        [matrix] = self.matrices
        out = self._device.empty(len(tokens), self._located.maker.layout.inputs)
        self._device.embed(matrix, tokens.data_ptr(), len(tokens), scale, out.data_ptr())
        return out

    def leading(self, outputs: int) -> "CpuLinear":
        """Returns the first outputs over the same memory. A panel's place does not depend on how many follow it."""

        def locate() -> Located:
            whole = self._located.maker.layout
            [run] = whole.runs
            part = replace(whole, runs=(replace(run, rows=outputs),))
            return Located(MatrixMaker(part), self._located.addresses)

        return CpuLinear(self._device, locate)

    @cached_property
    def _located(self) -> Located:
        return self._locate()

    @cached_property
    def _matrices_and_offsets(self) -> list[tuple[_native.Matrix, int]]:
        return list(zip(self.matrices, self._located.maker.column_offsets, strict=True))


class CpuHeadLinear:
    """A matrix for each head, as one call of the native kernels."""

    def __init__(self, device: CpuDevice, heads: list[Linear], rotary: int, paired: bool) -> None:
        self._device = device
        self._linears = [head for head in heads if isinstance(head, CpuLinear)]
        self._rotary = rotary
        self._paired = paired

    def __call__(self, x: torch.Tensor, rotation: torch.Tensor | None = None) -> torch.Tensor:
        out = self._device.empty(len(x), len(self._linears) * (self._linears[0].outputs + self._rotary))
        self._device.head_linear(self._heads, x.data_ptr(), len(x), address(rotation), out.data_ptr())
        return out

    @cached_property
    def _heads(self) -> _native.Heads:
        matrices = [matrix for head in self._linears for matrix in head.matrices]
        return _native.Heads(matrices, self._rotary, self._paired)
