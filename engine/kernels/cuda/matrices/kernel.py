"""The kernels that read a `Packed` matrix. A tile's codes become values in registers, just before they are used."""

import triton
import triton.language as tl

from engine.kernels.cuda.matrices import packed

_FLOAT32 = tl.constexpr(packed.FLOAT32)
_BFLOAT16 = tl.constexpr(packed.BFLOAT16)
_FLOAT16 = tl.constexpr(packed.FLOAT16)
_INT8 = tl.constexpr(packed.INT8)
_RUN = tl.constexpr(16)  # inputs that always share their factors


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x,
    out,
    matrices,
    tiles,
    order,
    bias,
    rows,
    outputs,
    x_stride,
    out_stride,
    share: tl.constexpr,
    layout: tl.constexpr,
    operands: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    steps: tl.constexpr,
    add: tl.constexpr,
):
    """Multiplies a tile of rows by a tile of a matrix's outputs.

    Each of `tiles` is a matrix, and a range of places in `order`, which lists rows of `out`. Row `i` of that reads row
    `i // share` of `x`. Each index of the grid's third axis sums `steps` tiles into an `out` of its own.
    """
    matrix, first, end = 0, tl.program_id(0) * tile_rows, rows
    if tiles is not None:
        tile = tiles + 3 * tl.program_id(0)
        matrix, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    base = tl.load(matrices + matrix)
    if (first >= end) | (base == 0):  # another launch has the matrices of another layout
        return
    places = (first + tl.arange(0, tile_rows)).to(tl.int64)
    real = places < end
    if order is not None:
        places = tl.load(order + places, real, 0)
    columns = (tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)).to(tl.int64)
    live = columns < outputs

    sums = tl.full([tile_rows, tile_outputs], 0.0, tl.float32)
    for step in range(steps):
        at = (tl.program_id(2) * steps + step) * tile_inputs
        inputs, inside = _inputs(base, at, layout, tile_inputs)
        own = tl.load(x + (places // share * x_stride)[:, None] + inputs[None, :], real[:, None] & inside[None, :], 0.0)
        weights = _values(base, columns, live, at, layout, operands, tile_inputs)
        sums = tl.dot(own.to(operands), tl.trans(weights), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + matrix * out_stride + columns, live, 0.0)[None, :]
    targets = out + ((tl.program_id(2) * rows + places) * out_stride)[:, None] + columns[None, :]
    wanted = real[:, None] & live[None, :]
    if add:
        sums += tl.load(targets, wanted, 0.0).to(tl.float32)
    tl.store(targets, sums.to(out.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=["count"])
def look_up(tokens, out, matrices, count, layout: tl.constexpr, tile_rows: tl.constexpr, tile_inputs: tl.constexpr):
    """Writes the matrix's row for each token, in float32."""
    places = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    base, real, at = tl.load(matrices), places < count, tl.program_id(1) * tile_inputs
    values = _values(base, tl.load(tokens + places, real, 0).to(tl.int64), real, at, layout, tl.float32, tile_inputs)
    inputs, inside = _inputs(base, at, layout, tile_inputs)
    targets = out + (places.to(tl.int64) * layout.inputs)[:, None] + inputs[None, :]
    tl.store(targets, values, real[:, None] & inside[None, :])


@triton.jit
def _inputs(base, at, layout: tl.constexpr, count: tl.constexpr):
    """Returns the inputs that the columns from `at` on multiply, and which of these columns exist."""
    inputs = at + tl.arange(0, count)
    inside = inputs < layout.inputs
    if layout.order_at:
        inputs = tl.load(_pointer(base + layout.order_at, tl.int32) + inputs, inside, 0)
    return inputs, inside


@triton.jit
def _values(base, rows, live, at, layout: tl.constexpr, dtype: tl.constexpr, count: tl.constexpr):
    """Returns the matrix's values as [rows, count], from the column `at` on. Those beyond the matrix are finite."""
    if layout.floats:
        columns = at + tl.arange(0, count)
        index = rows[:, None] * layout.inputs + columns[None, :]
        wanted = live[:, None] & (columns < layout.inputs)[None, :]
        if layout.floats == _BFLOAT16 and dtype == tl.bfloat16:
            values = tl.load(_pointer(base, tl.bfloat16) + index, wanted, 0.0)
        else:
            values = _floats(base, index, wanted, layout.floats)
    else:
        codes = _plane(base, rows, live, at, layout.low_bits, layout.padded, count)
        if layout.high_bits:
            high = _plane(base + layout.high_at, rows, live, at, layout.high_bits, layout.padded, count)
            codes |= high << layout.low_bits
        runs = at + tl.arange(0, count // _RUN) * _RUN
        coarse, has_coarse = _factors_at(rows, live, runs // layout.block, layout.blocks)
        fine, has_fine = _factors_at(rows, live, runs // layout.group, layout.groups)
        scales = _floats(base + layout.scales_at, coarse, has_coarse, layout.scale)
        if layout.fine_scale:
            scales *= _floats(base + layout.fine_scales_at, fine, has_fine, layout.fine_scale)
        values = tl.reshape(_numbers(codes, layout), [rows.shape[0], count // _RUN, _RUN]) * scales[:, :, None]
        if layout.offset:
            offsets = _floats(base + layout.offsets_at, coarse, has_coarse, layout.offset)
            if layout.fine_offset:
                offsets *= _floats(base + layout.fine_offsets_at, fine, has_fine, layout.fine_offset)
            values += offsets[:, :, None]
        values = tl.reshape(values, [rows.shape[0], count])
    return values.to(dtype)


@triton.jit
def _plane(base, rows, live, at, bits: tl.constexpr, padded: tl.constexpr, count: tl.constexpr):
    """Unpacks one section's `bits` of each code, as [rows, count]."""
    each: tl.constexpr = 32 // bits
    words = at // each + tl.arange(0, count // each)
    index = rows[:, None] * (padded // each) + words[None, :]
    found = tl.load(_pointer(base, tl.int32) + index, live[:, None] & (words < padded // each)[None, :], 0)
    codes = found[:, :, None] >> (tl.arange(0, each) * bits)[None, None, :] & (1 << bits) - 1
    return tl.reshape(codes, [rows.shape[0], count])


@triton.jit
def _numbers(codes, layout: tl.constexpr):
    """Turns codes into the numbers that the scales multiply."""
    if layout.fp8:
        numbers = _float8(codes)
    elif layout.tabled:
        low, high = (
            tl.where(codes < 4, layout.table_0, layout.table_1),
            tl.where(codes < 12, layout.table_2, layout.table_3),
        )
        numbers = (tl.where(codes < 8, low, high).to(tl.int32) << 24 - 8 * (codes & 3) >> 24).to(tl.float32)
    else:
        numbers = (codes - layout.zero).to(tl.float32)
    return numbers


@triton.jit
def _factors_at(rows, live, places, count: tl.constexpr):
    """Returns the indices of some factors in rows of `count`, and which of them exist."""
    return rows[:, None] * count + places[None, :], live[:, None] & (places < count)[None, :]


@triton.jit
def _floats(base, index, wanted, kind: tl.constexpr):
    """Loads values of some kind as float32. bfloat16 is read by its bits, which the interpreter can do too."""
    if kind == _FLOAT32:
        found = tl.load(_pointer(base, tl.float32) + index, wanted, 0.0)
    elif kind == _FLOAT16:
        found = tl.load(_pointer(base, tl.float16) + index, wanted, 0.0)
    elif kind == _INT8:
        found = tl.load(_pointer(base, tl.int8) + index, wanted, 0)
    elif kind == _BFLOAT16:
        found = (tl.load(_pointer(base, tl.int16) + index, wanted, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        found = _float8(tl.load(_pointer(base, tl.uint8) + index, wanted, 0).to(tl.int32))
    return found.to(tl.float32)


@triton.jit
def _float8(codes):
    """Converts E4M3 codes through float16, whose exponent is one bit wider, since Ampere has no such type."""
    return ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _pointer(address, dtype: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)
