"""Copies rows of logits, and applies grammar masks, biases and penalties to the copies on the device."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from engine.kernels.cuda.transfer import upload

_BLOCK = 1024


class Adjustment(NamedTuple):
    row: int
    mask: NDArray[np.uint8] | None  # a bit for each allowed token
    # [tokens, 4], no token twice: the token, what is added, the repetition penalty, and what is then taken off
    edits: NDArray[np.float64]


@triton.jit
def _copy_allowed(logits, stride, vocabulary, sources, masks, out, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    inside = tokens < vocabulary
    source, mask = tl.load(sources + 2 * row), tl.load(sources + 2 * row + 1)
    values = tl.load(logits + source * stride + tokens, mask=inside)
    if mask >= 0:
        bits = tl.load(masks + mask * tl.cdiv(vocabulary, 8) + (tokens >> 3), mask=inside, other=0)
        allowed = ((bits.to(tl.int32) >> (tokens & 7)) & 1) == 1
        values = tl.where(allowed | (values != values), values, -float("inf"))  # no mask hides a NaN
    tl.store(out + row * vocabulary + tokens, values, mask=inside)


@triton.jit(do_not_specialize=["count"])
def _edit(logits, edits, count, block: tl.constexpr):
    """Rounds where the host's sampler does. An edit's first field is its place among all the rows."""
    which = tl.program_id(0) * block + tl.arange(0, block)
    inside = which < count
    at = logits + tl.load(edits + 4 * which, mask=inside, other=0.0).to(tl.int64)
    bias = tl.load(edits + 4 * which + 1, mask=inside, other=0.0).to(tl.float32)
    penalty = tl.load(edits + 4 * which + 2, mask=inside, other=1.0)
    less = tl.load(edits + 4 * which + 3, mask=inside, other=0.0)
    values = (tl.load(at, mask=inside, other=0.0) + bias).to(tl.float64)
    values = tl.where(values > 0, values / penalty, values * penalty).to(tl.float32)
    values = tl.where(less == float("inf"), -float("inf"), (values.to(tl.float64) - less).to(tl.float32))
    tl.store(at, values, mask=inside)


def adjusted(logits: torch.Tensor, vocabulary: int, adjustments: list[Adjustment]) -> torch.Tensor:
    """A row of `vocabulary` logits for each adjustment."""
    device, width = logits.device, triton.cdiv(vocabulary, 8)
    masks: list[NDArray[np.uint8]] = []
    sources = []
    for row, mask, _ in adjustments:
        sources.append((row, -1 if mask is None else len(masks)))
        if mask is not None:
            masks.append(mask[:width])
    bits = upload(torch.from_numpy(np.stack(masks or [np.zeros(1, np.uint8)])), device)
    out = logits.new_empty((len(adjustments), vocabulary))
    grid = len(adjustments), triton.cdiv(vocabulary, _BLOCK)
    _copy_allowed[grid](logits, logits.stride(0), vocabulary, upload(torch.tensor(sources), device), bits, out, _BLOCK)
    edits = np.concatenate([each.edits + np.array([row * vocabulary, 0, 0, 0]) for row, each in enumerate(adjustments)])
    if len(edits):
        _edit[(triton.cdiv(len(edits), _BLOCK),)](out, upload(torch.from_numpy(edits), device), len(edits), _BLOCK)
    return out
