"""A linear layer on the device. Inputs are rounded to the model's type, and sums are float32."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate

import torch

from engine.kernels.cuda.activation import activated
from engine.kernels.cuda.matrices.packed import Packed
from engine.kernels.cuda.matrices.products import Stack, product, rows_of
from engine.kernels.cuda.norm import rms_norm
from engine.kernels.interface import Activation, Linear, Norm
from engine.kernels.weight import Weight


class CudaLinear:
    """A `Linear` on the GPU."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        weight: Weight | list[Weight],
        bias: torch.Tensor | None,
        gate: Activation | None,
        narrow: bool,
    ) -> None:
        """Packs the matrix. A lone matrix of floats keeps to its own type, and any other multiplies in `dtype`.

        With `narrow` or `gate`, the result has that type too, since only attention or a matrix reads it.
        """
        self.parts = [Packed.of(part, device) for part in (weight if isinstance(weight, list) else [weight])]
        self._plain = isinstance(weight, torch.Tensor)
        self.dtype = self.parts[0].data.dtype if self._plain else dtype
        self.gate = gate
        self._narrow = narrow
        kept = self.dtype if narrow and self._plain else torch.float32
        self.bias = None if bias is None else bias.to(device, kept, copy=True)

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        x = rounded(x, norm, self.dtype)
        if self._narrow and self._plain:
            return torch.nn.functional.linear(x, self.parts[0].data, self.bias)
        results = [product(x, part) for part in self.parts]
        y = results[0] if len(results) == 1 else torch.cat(results, dim=1)
        if self.gate is not None:
            y = activated(y, self.bias, self.gate, self.dtype)
        elif self.bias is not None:
            y += self.bias
        if self._narrow:
            return y.to(self.dtype)
        return y if add_to is None else add_to.add_(y)

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        rows = rows_of(self.parts[0], tokens)
        return rows if scale == 1 else rows.mul_(scale)

    def leading(self, outputs: int) -> "CudaLinear":
        part = copy(self)
        part.parts = [self.parts[0].leading(outputs)]
        return part


def rounded(x: torch.Tensor, norm: Norm | None, dtype: torch.dtype) -> torch.Tensor:
    """Returns the rows in `dtype`, normed first if asked."""
    return x.to(dtype).contiguous() if norm is None else rms_norm(x, norm, dtype)


def stacked(linears: Sequence[Linear]) -> tuple[Stack, CudaLinear]:
    """Returns a stack of the matrices without their activation, and the first, whose type and activation all share."""
    members = []
    matrices = []
    for linear in linears:
        assert isinstance(linear, CudaLinear)
        first_columns = accumulate((part.outputs for part in linear.parts), initial=0)
        members.append(linear)
        matrices.append(list(zip(first_columns, linear.parts, strict=False)))
    biases = [linear.bias for linear in members if linear.bias is not None]
    return Stack(matrices, torch.stack(biases) if biases else None), members[0]
