"""Gated delta and Mamba-2 layers, token by token, on a state that lies as in reference/recurrent.py.

One launch convolves every row, those that are replayed too. In a second, each program keeps a strip of one head's
matrix in registers for its whole span. Only the third overwrites the ring of inputs, which the first has read.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.states.tables import KEPT, STATE_FIELDS, Tables
from engine.kernels.interface import RecurrentLayer
from engine.kernels.reference.recurrent import gated_and_normed

_FIELDS = tl.constexpr(STATE_FIELDS)
_KEPT = tl.constexpr(KEPT)
_COLUMNS = 512
_STRIP_FLOATS = 4096


@dataclass(frozen=True)
class _Shape:
    """A `Recurrence` as plain fields, for which the kernels are compiled."""

    delta: bool
    tiled: bool
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    slots: int
    channels: int
    values: int
    input_floats: int
    matrix_floats: int
    gates_at: int
    queries_at: int
    keys_at: int
    values_at: int


def recur(rows: torch.Tensor, layer: RecurrentLayer, tables: Tables) -> torch.Tensor:
    """Runs a recurrent layer as `Backend.recur` describes."""
    sizes = layer.shape
    columns = sizes.columns
    shape = _Shape(
        delta=sizes.delta,
        tiled=sizes.tiled,
        key_heads=sizes.key_heads,
        value_heads=sizes.value_heads,
        key_size=sizes.key_size,
        value_size=sizes.value_size,
        taps=sizes.taps,
        slots=sizes.slots(layer.rollback),
        channels=sizes.channels,
        values=sizes.values,
        input_floats=sizes.input_floats,
        matrix_floats=sizes.matrix_floats,
        gates_at=columns.gates,
        queries_at=columns.queries,
        keys_at=columns.keys,
        values_at=columns.values,
    )
    mixed = rows.new_empty(len(tables.rows), shape.input_floats)
    out = rows.new_empty(len(rows), shape.values)
    place = tables.spans, layer.place.offset, tables.block_bytes
    blocks = triton.cdiv(shape.input_floats, _COLUMNS)
    keys = triton.next_power_of_2(shape.key_size)
    strip = min(triton.next_power_of_2(shape.value_size), max(1, _STRIP_FLOATS // keys))
    _prepare[len(mixed), blocks](rows, mixed, layer.taps, layer.taps_bias, tables.rows, *place, shape, _COLUMNS)
    grid = len(tables.spans), shape.value_heads, triton.cdiv(shape.value_size, strip)
    _advance[grid](mixed, out, layer.rates, layer.step_bias, layer.skip, *sizes.step_limits, *place, shape, keys, strip)
    _keep_inputs[len(tables.spans), blocks](rows, *place, shape, _COLUMNS)
    return gated_and_normed(out, rows, layer)


@triton.jit
def _prepare(rows, mixed, taps, bias, row_spans, spans, offset, block_bytes, shape: tl.constexpr, block: tl.constexpr):
    """Writes a row of `mixed`: the channels after their convolution and SiLU, and then the scalars as they came."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.load(row_spans + row)
    if index < 0:
        return
    span, columns = spans + index * _FIELDS, tl.program_id(1) * block + tl.arange(0, block)
    position, convolved = tl.load(span + 3) + row - tl.load(span + 12), columns < shape.channels
    own = _input(rows, span, position, columns, offset, block_bytes, shape)
    total = own * tl.load(taps + (shape.taps - 1) * shape.channels + columns, convolved, 0.0)
    for tap in tl.static_range(shape.taps - 1):
        earlier = _input(rows, span, position - (shape.taps - 1) + tap, columns, offset, block_bytes, shape)
        total += earlier * tl.load(taps + tap * shape.channels + columns, convolved, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, convolved, 0.0)
    result = tl.where(convolved, total / (1 + tl.exp(-total)), own)
    tl.store(mixed + row * shape.input_floats + columns, result, columns < shape.input_floats)


@triton.jit
def _advance(
    mixed,
    out,
    rates,
    step_bias,
    skip,
    least_step,
    most_step,
    spans,
    offset,
    block_bytes,
    shape: tl.constexpr,
    padded_keys: tl.constexpr,
    strip: tl.constexpr,
):
    """Takes a strip of one head's state through a span, and writes the results and the states that are to be kept."""
    span, head = spans + tl.program_id(0) * _FIELDS, tl.program_id(1)
    start, base = tl.load(span + 2).to(tl.int32), tl.load(span + 3).to(tl.int32)
    end = start + tl.load(span + 1).to(tl.int32)
    if start == end:
        return
    key_head = head % shape.key_heads if shape.tiled else head // (shape.value_heads // shape.key_heads)
    keys, values = tl.arange(0, padded_keys), tl.program_id(2) * strip + tl.arange(0, strip)
    has_key, has_value = keys < shape.key_size, values < shape.value_size
    cells = (head * shape.key_size + keys[:, None]) * shape.value_size + values[None, :]
    real = has_key[:, None] & has_value[None, :]
    state = tl.load(_floats(tl.load(span + 5), cells, real, offset, block_bytes), real & (base > 0), 0.0)
    rate, bias, kept = tl.load(rates + head), tl.load(step_bias + head), tl.arange(0, _KEPT)
    kept_positions = tl.load(span + 4 + 2 * kept)
    mixed += (tl.load(span + 12) - base) * shape.input_floats
    out += (tl.load(span) - start) * shape.values + head * shape.value_size

    for position in range(base, end):
        row = mixed + tl.cast(position, tl.int64) * shape.input_floats
        query = tl.load(row + shape.queries_at + key_head * shape.key_size + keys, has_key, 0.0)
        key = tl.load(row + shape.keys_at + key_head * shape.key_size + keys, has_key, 0.0)
        value = tl.load(row + shape.values_at + head * shape.value_size + values, has_value, 0.0)
        step = _softplus(tl.load(row + (shape.input_floats - shape.value_heads) + head) + bias)
        step = tl.minimum(tl.maximum(step, least_step), most_step)
        state *= tl.exp(step * rate)
        if shape.delta:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * shape.key_size)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = 1 / (1 + tl.exp(-tl.load(row + shape.channels + head)))
            change = (value - tl.sum(key[:, None] * state, 0)) * strength
        else:
            change = value * step
        state += key[:, None] * change[None, :]
        if position >= start:
            result = tl.sum(query[:, None] * state, 0)
            if skip is not None:
                result += tl.load(skip + head) * value
            tl.store(out + tl.cast(position, tl.int64) * shape.values + values, result, has_value)
            if tl.max((kept_positions == position + 1).to(tl.int32)) > 0:
                for which in range(_KEPT):
                    if tl.load(span + 4 + 2 * which) == position + 1:
                        tl.store(_floats(tl.load(span + 5 + 2 * which), cells, real, offset, block_bytes), state, real)


@triton.jit
def _keep_inputs(rows, spans, offset, block_bytes, shape: tl.constexpr, block: tl.constexpr):
    """Writes a span's last inputs to the ring of each state that it keeps.

    The span's own ring comes last, since a snapshot may need what that holds.
    """
    span, columns = spans + tl.program_id(0) * _FIELDS, tl.program_id(1) * block + tl.arange(0, block)
    start, inside = tl.load(span + 2).to(tl.int32), columns < shape.input_floats
    end = start + tl.load(span + 1).to(tl.int32)
    for turn in range(_KEPT):
        which = _KEPT - 1 - turn
        last = tl.where(which == 0, end, tl.load(span + 4 + 2 * which).to(tl.int32))
        first = tl.where(which == 0, tl.maximum(start, end - shape.slots), tl.maximum(0, last - (shape.taps - 1)))
        if (start < last) & (last <= end):
            for position in range(first, last):
                own = _input(rows, span, position, columns, offset, block_bytes, shape)
                cells = shape.matrix_floats + position % shape.slots * shape.input_floats + columns
                tl.store(_floats(tl.load(span + 5 + 2 * which), cells, inside, offset, block_bytes), own, inside)
        tl.debug_barrier()


@triton.jit
def _input(rows, span, position, columns, offset, block_bytes, shape: tl.constexpr):
    """Loads a token's row without its gates: from the step's rows, from the ring, or as zeros before position 0."""
    start, inside = tl.load(span + 2), columns < shape.input_floats
    row = rows + (tl.load(span) + position - start) * (shape.input_floats + shape.values)
    new = tl.load(
        row + tl.where(columns < shape.gates_at, columns, columns + shape.values), inside & (position >= start), 0.0
    )
    held = inside & (position < start) & (position >= 0)
    cells = shape.matrix_floats + tl.maximum(position, 0) % shape.slots * shape.input_floats + columns
    return new + tl.load(_floats(tl.load(span + 5), cells, held, offset, block_bytes), held, 0.0)


@triton.jit
def _floats(blocks, cells, wanted, offset, block_bytes):
    """Returns pointers to floats of a layer's state, which lies end to end across the blocks that are listed."""
    at = offset + 4 * cells
    addresses = tl.load(blocks.to(tl.pointer_type(tl.int64)) + at // block_bytes, wanted, 0)
    return (addresses + at % block_bytes).to(tl.pointer_type(tl.float32))


@triton.jit
def _softplus(x):
    """Returns log(1 + exp(x)). The sum with 1 would lose a small power's digits, so that takes a series."""
    power = tl.exp(tl.minimum(x, 20.0))
    return tl.where(x > 20, x, tl.where(power < 0.01, power * (1 - power * (0.5 - power / 3)), tl.log(1 + power)))
