"""Matrices on the device, multiplied by cuBLAS. Inputs are rounded to the weights' type, and sums are float32."""

from copy import copy

import torch

from engine.kernels.cuda.activation import gated
from engine.kernels.cuda.norm import rms_norm
from engine.kernels.cuda.transfer import upload
from engine.kernels.interface import Activation, Norm


class CudaLinear:
    def __init__(
        self,
        device: torch.device,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        gate: Activation | None,
        narrow: bool,
    ) -> None:
        """With `narrow` or `gate`, the result has the weights' type, since only attention or a matrix reads it."""
        self._weight = weight.to(device, copy=True).contiguous()
        self._bias = None if bias is None else bias.to(device, weight.dtype if narrow else torch.float32, copy=True)
        self._gate, self._narrow = gate, narrow

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        dtype = self._weight.dtype
        x = x.to(dtype) if norm is None else rms_norm(x, norm, dtype)
        if self._narrow:
            return torch.nn.functional.linear(x, self._weight, self._bias)
        y = self._multiply(x)
        if self._gate is not None:
            y = gated(y, self._bias, self._gate, dtype)
        elif self._bias is not None:
            y += self._bias
        return y if add_to is None else add_to.add_(y)

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        rows = self._weight.index_select(0, upload(tokens, self._weight.device)).float()
        return rows if scale == 1 else rows.mul_(scale)

    def leading(self, outputs: int) -> "CudaLinear":
        part = copy(self)
        part._weight = self._weight[:outputs]
        return part

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        if not len(x):
            return x.new_empty((0, len(self._weight)), dtype=torch.float32)
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, self._weight.T, out_dtype=torch.float32)
        return x.float() @ self._weight.float().T  # torch has `out_dtype` for CUDA alone
