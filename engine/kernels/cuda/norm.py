"""RMS norm, fused with the rounding for the next matrix or with the residual's sum."""

import torch
import triton
import triton.language as tl

from engine.kernels.interface import Norm


@triton.jit
def _norm(x, weight, out, size, eps, add: tl.constexpr, block: tl.constexpr):
    columns = tl.arange(0, block)
    inside = columns < size
    at = tl.program_id(0).to(tl.int64) * size + columns
    row = tl.load(x + at, mask=inside, other=0.0)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / size + eps) * tl.load(weight + columns, mask=inside, other=0.0)
    if add:
        row += tl.load(out + at, mask=inside, other=0.0)
    tl.store(out + at, row.to(out.dtype.element_ty), mask=inside)


def rms_norm(x: torch.Tensor, norm: Norm, dtype: torch.dtype, add_to: torch.Tensor | None = None) -> torch.Tensor:
    """Norms each row into `dtype`, or with `add_to`, adds the normed row to that in place."""
    rows, size = x.shape
    out = torch.empty_like(x, dtype=dtype) if add_to is None else add_to
    block = triton.next_power_of_2(size)
    warps = max(1, min(16, block // 512))
    _norm[(rows,)](x, norm.weight, out, size, norm.eps, add_to is not None, block, num_warps=warps)
    return out
