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
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        weight: Weight | list[Weight],
        bias: torch.Tensor | None,
        gate: Activation | None,
        narrow: bool,
    ) -> None:
        """A lone matrix of floats keeps to its own type, and any other multiplies in `dtype`.

        With `narrow` or `gate`, the result has that type too, since only attention or a matrix reads it.
        """
        self.parts = [Packed.of(part, device) for part in (weight if isinstance(weight, list) else [weight])]
        self._plain = isinstance(weight, torch.Tensor)
        self.dtype = self.parts[0].data.dtype if self._plain else dtype
        self.gate, self._narrow = gate, narrow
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
    return x.to(dtype).contiguous() if norm is None else rms_norm(x, norm, dtype)


def stacked(linears: Sequence[Linear]) -> tuple[Stack, CudaLinear]:
    """Without their activation. The first tells that, and the type of them all."""
    own = [each for each in linears if isinstance(each, CudaLinear)]
    assert len(own) == len(linears)
    columns = (accumulate((part.outputs for part in each.parts), initial=0) for each in own)
    matrices = [list(zip(firsts, each.parts, strict=False)) for firsts, each in zip(columns, own, strict=True)]
    biases = [each.bias for each in own if each.bias is not None]
    return Stack(matrices, torch.stack(biases) if biases else None), own[0]
