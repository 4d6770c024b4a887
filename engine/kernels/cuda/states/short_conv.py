"""Short convolutions over a rolling window, which lies as in reference/recurrent.py.

Every row reads the window in one launch, and only a second moves it on.
"""

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.states.tables import ROLL_FIELDS, Tables
from engine.kernels.interface import ConvLayer

_FIELDS = tl.constexpr(ROLL_FIELDS)
_CHANNELS = 256


def short_conv(bcx: torch.Tensor, layer: ConvLayer, tables: Tables) -> torch.Tensor:
    """Runs a short convolution as `Backend.short_conv` describes."""
    taps, channels = layer.weight.shape
    out = bcx.new_empty(len(bcx), channels)
    blocks = triton.cdiv(channels, _CHANNELS)
    width = layer.kind.width
    shape = layer.place.offset, channels, taps, width, _CHANNELS
    _convolve[len(tables.rows), blocks](bcx, out, layer.weight, layer.bias, tables.spans, tables.rows, *shape)
    _roll[len(tables.spans), blocks](bcx, tables.spans, *shape, triton.next_power_of_2(width))
    return out


@triton.jit(do_not_specialize=["offset"], do_not_specialize_on_alignment=["spans", "rows"])
def _convolve(
    bcx,
    out,
    weight,
    bias,
    spans,
    rows,
    offset,
    channels: tl.constexpr,
    taps: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
):
    """Writes one row's result."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(rows + row)
    if index < 0:
        return
    span, columns = spans + index * _FIELDS, tl.program_id(1) * block + tl.arange(0, block)
    inside, position = columns < channels, tl.load(span + 2) + row - tl.load(span)
    total = tl.full([block], 0.0, tl.float32)
    for tap in tl.static_range(taps):
        own = _input(bcx, span, position - (taps - 1) + tap, columns, inside, offset, channels, width)
        total += own * tl.load(weight + tap * channels + columns, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0)
    gates = tl.load(bcx + (3 * row + 1) * channels + columns, inside, 0.0)
    tl.store(out + row * channels + columns, gates * total, inside)


@triton.jit(do_not_specialize=["offset"])
def _roll(
    bcx,
    spans,
    offset,
    channels: tl.constexpr,
    taps: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    padded_width: tl.constexpr,
):
    """Moves a span's window on to its end, and writes any snapshot."""
    span = spans + tl.program_id(0) * _FIELDS
    start, snapshot, boundary = tl.load(span + 2), tl.load(span + 6), tl.load(span + 7)
    end = start + tl.load(span + 1)
    if start == end:
        return
    slots, columns = tl.arange(0, padded_width)[:, None], (tl.program_id(1) * block + tl.arange(0, block))[None, :]
    inside, cells = (slots < width) & (columns < channels), slots * channels + columns
    if (snapshot != 0) & (start < boundary) & (boundary <= end):
        needed = inside & (slots >= width - (taps - 1))
        history = _input(bcx, span, boundary - width + slots, columns, needed, offset, channels, width)
        tl.store((snapshot + offset).to(tl.pointer_type(tl.float32)) + cells, history, needed)
    window = _input(bcx, span, end - width + slots, columns, inside, offset, channels, width)
    tl.debug_barrier()  # another thread has read the slot that this one writes
    tl.store((tl.load(span + 3) + offset).to(tl.pointer_type(tl.float32)) + cells, window, inside)


@triton.jit
def _input(bcx, span, positions, columns, wanted, offset, channels: tl.constexpr, width: tl.constexpr):
    """Loads B times x: from the step's rows, from the window, or as zeros before all that the window holds."""
    start = tl.load(span + 2)
    fresh, at = wanted & (positions >= start), bcx + (tl.load(span) + positions - start) * 3 * channels + columns
    new = tl.load(at, fresh, 0.0) * tl.load(at + 2 * channels, fresh, 0.0)
    window = (tl.load(span + 3) + offset).to(tl.pointer_type(tl.float32))
    held = wanted & (positions < start) & (positions >= tl.load(span + 5))
    return new + tl.load(window + (width - tl.load(span + 4) + positions) * channels + columns, held, 0.0)
