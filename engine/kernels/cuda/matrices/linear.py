"""A linear layer on the device. Inputs are rounded to the model's type, and sums are float32."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate

import torch

from engine.kernels.cuda.activation import activated
from engine.kernels.cuda.matrices.packed import Allocate, Packed, runs
from engine.kernels.cuda.matrices.products import (
    FEW_ROWS,
    Epilogue,
    Multiplier,
    Stack,
    activates_itself,
    go_together,
    rows_of,
)
from engine.kernels.cuda.matrices.reordering import reordered
from engine.kernels.cuda.norm import rms_norm
from engine.kernels.interface import Activation, Linear, Norm
from engine.kernels.weight import Weight


class CudaLinear:
    """A `Linear` on the GPU. Neighbouring parts in one format are packed as one. Few rows take one launch."""

    def __init__(
        self,
        multiplier: Multiplier,
        dtype: torch.dtype,
        weight: Weight | list[Weight],
        bias: torch.Tensor | None,
        gate: Activation | None,
        narrow: bool,
        bits: int | None = None,
        allocate: Allocate | None = None,
    ) -> None:
        """Packs the matrix. A lone matrix of floats keeps to its own type, and any other multiplies in `dtype`.

        With `narrow` or `gate`, the result has that type too, since only attention or a matrix reads it.
        """
        device = multiplier.device
        self._multiplier = multiplier
        self.parts = [Packed.of(run, device, allocate) for run in runs(weight, bits, device)]
        self._plain = isinstance(weight, torch.Tensor) and bits is None
        self.dtype = self.parts[0].data.dtype if self._plain else dtype
        self.gate = gate
        self.bias = None if bias is None else bias.to(device, torch.float32, copy=True)
        self._result_dtype = self.dtype if narrow or gate else torch.float32

    @property
    def outputs(self) -> int:
        """The columns of the result."""
        sums = sum(part.outputs for part in self.parts)
        return sums // 2 if Epilogue(activation=self.gate).gated else sums

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        x = x.contiguous()
        if self._plain and len(x) > FEW_ROWS and not self._multiplier.exact:
            y = self._by_cublas(x.to(self.dtype) if norm is None else rms_norm(x, norm, self.dtype))
        elif self.gate and not activates_itself(self.parts, self.gate):
            sums = x.new_empty((len(x), 2 * self.outputs), dtype=torch.float32)
            self._multiply(x, norm, sums, None, add=False)
            y = activated(sums, None, self.gate, self.dtype)
        else:
            out = x.new_empty((len(x), self.outputs), dtype=self._result_dtype) if add_to is None else add_to
            self._multiply(x, norm, out, self.gate, add=add_to is not None)
            return out
        return y if add_to is None else add_to.add_(y)

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        [matrix] = self.parts
        return rows_of(matrix, tokens, scale)

    def leading(self, outputs: int) -> "CudaLinear":
        part = copy(self)
        part.parts = [self.parts[0].leading(outputs)]
        return part

    def _multiply(
        self, x: torch.Tensor, norm: Norm | None, out: torch.Tensor, gate: Activation | None, add: bool
    ) -> None:
        if not len(x):
            return
        normed = x  # for the parts that keep the inputs' own order
        if norm is not None and not all(part.layout.order_at for part in self.parts):
            normed = rms_norm(x, norm, self.dtype)
        if go_together(self.parts, len(x)):
            self._multiplier.together(normed, self.parts, self.dtype, out, Epilogue(self.bias, gate, add))
            return
        for column, part in _with_columns(self.parts):
            order = part.order
            inputs = normed if order is None else reordered(x, order, norm, self.dtype)
            epilogue = Epilogue(None if self.bias is None else self.bias[column:], gate, add)
            self._multiplier(inputs, part, self.dtype, out[:, column : column + part.outputs], epilogue)

    def _by_cublas(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.parts[0].data
        if self.gate is None and self.bias is None and self._result_dtype == self.dtype:
            return torch.mm(x, weight.T)
        if x.is_cuda and self.dtype != torch.float32:
            sums = torch.mm(x, weight.T, out_dtype=torch.float32)
        else:  # torch has `out_dtype` for CUDA alone
            sums = x.float() @ weight.float().T
        if self.gate is not None:
            return activated(sums, self.bias, self.gate, self.dtype)
        if self.bias is not None:
            sums += self.bias
        return sums.to(self._result_dtype)


def stacked(linears: Sequence[Linear]) -> tuple[Stack, CudaLinear]:
    """Returns a stack of the matrices, and the first of them, whose type and activation all share."""
    members = []
    for linear in linears:
        assert isinstance(linear, CudaLinear)
        members.append(linear)
    first = members[0]
    biases = [linear.bias for linear in members if linear.bias is not None]
    matrices = [_with_columns(linear.parts) for linear in members]
    return Stack(matrices, first.dtype, torch.stack(biases) if biases else None, first.gate), first


def _with_columns(parts: list[Packed]) -> list[tuple[int, Packed]]:
    """Returns each part after its first column."""
    return list(zip(accumulate((part.outputs for part in parts), initial=0), parts, strict=False))
