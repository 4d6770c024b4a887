"""The gated activation, fused with the bias before it and the rounding for the next matrix."""

import torch
import triton
import triton.language as tl

from engine.kernels.interface import Activation
from engine.kernels.reference import backend as plain

_BLOCK = 1024


@triton.jit
def _gate(both, bias, out, size, gelu: tl.constexpr, block: tl.constexpr):
    """Adds the bias to rows of [gates, values], and writes activation(gates) * values."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < size
    gate = tl.load(both + 2 * row * size + columns, mask=inside, other=0.0)
    up = tl.load(both + (2 * row + 1) * size + columns, mask=inside, other=0.0)
    if bias is not None:
        gate += tl.load(bias + columns, mask=inside, other=0.0)
        up += tl.load(bias + size + columns, mask=inside, other=0.0)
    slope = gate
    if gelu:  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        slope = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    tl.store(out + row * size + columns, (gate / (1 + tl.exp(-slope)) * up).to(out.dtype.element_ty), mask=inside)


def activated(both: torch.Tensor, bias: torch.Tensor | None, gate: Activation, dtype: torch.dtype) -> torch.Tensor:
    """Adds the bias and applies the activation, into `dtype`. Only SiLU and tanh GELU have a kernel."""
    if gate not in ("silu", "gelu_tanh"):
        return plain.activated(both if bias is None else both + bias, gate).to(dtype)
    rows = len(both)
    size = both.shape[1] // 2
    out = both.new_empty((rows, size), dtype=dtype)
    _gate[(rows, triton.cdiv(size, _BLOCK))](both, bias, out, size, gate == "gelu_tanh", _BLOCK)
    return out
