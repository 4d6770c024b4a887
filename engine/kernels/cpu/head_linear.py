"""A matrix for each head, as one call of the native kernels."""

import torch

from engine.kernels.cpu import _native
from engine.kernels.cpu.device import CpuDevice, address
from engine.kernels.cpu.linear import CpuLinear
from engine.kernels.interface import Linear


class CpuHeadLinear:
    def __init__(self, device: CpuDevice, heads: list[Linear], rotary: int, paired: bool) -> None:
        own = [head for head in heads if isinstance(head, CpuLinear)]
        self._device, self._owned = device, own  # the native object points into them
        self._heads = _native.Heads([matrix for head in own for matrix in head.matrices], rotary, paired)
        self._outputs = len(heads) * (own[0].outputs + rotary)

    def __call__(self, x: torch.Tensor, rotation: torch.Tensor | None = None) -> torch.Tensor:
        out = self._device.empty(len(x), self._outputs)
        self._device.head_linear(self._heads, x.data_ptr(), len(x), address(rotation), out.data_ptr())
        return out
