"""The kernels that read a `Packed` matrix.

The weights are the dot's left operand. So they go from registers straight into the tensor cores, and the tile is high
enough for one kind of MMA whatever the number of rows.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from engine.kernels.cuda.activation import apply_activation
from engine.kernels.cuda.matrices.elements import floats_at, pointer, values_at
from engine.kernels.cuda.matrices.packed import PackedLayout
from engine.kernels.cuda.matrices.unpacking import step_values

_ELEMENT_STEP = tl.constexpr(32)  # the inputs in a step whose values are read one by one


@dataclass(frozen=True)
class Part:
    """One part's share of a launch of `multiply_parts`."""

    layout: PackedLayout
    column: int  # its first in the result
    outputs: int
    tile_outputs: int
    tile_inputs: int
    split_inputs: int
    tiles: int
    first_program: int
    programs: int  # one for each split of each tile
    first_partial: int
    first_arrival: int


@dataclass(frozen=True)
class Parts:
    """What `multiply_parts` is compiled for. Triton would take a bare tuple for several arguments."""

    each: tuple[Part, ...]


@triton.jit(do_not_specialize=["rows", "outputs", "out_stride", "own_inputs"], do_not_specialize_on_alignment=["out"])
def multiply(
    x,
    out,
    matrices,
    tiles,
    order,
    bias,
    partials,
    arrivals,
    rows,
    outputs,
    own_inputs,
    x_stride,
    out_stride,
    bias_stride: tl.constexpr,
    share: tl.constexpr,
    layout: tl.constexpr,
    operands: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    split_inputs: tl.constexpr,
    several_splits: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
):
    """Multiplies a tile of rows by a tile of a matrix's outputs, adds the bias and applies the activation.

    Without `tiles`, `matrices` is the matrix. Otherwise it is their addresses, and each of `tiles` is a matrix and a
    range of places in `order`, which lists rows of `out`. Row `i` of that reads row `i // share` of `x`, which is in
    the order of the matrix's columns. A `gated` matrix has `outputs` gates and then as many values.

    Each `split_inputs` are summed from zero, and those sums are added in order. A program takes `own_inputs`, which is
    one split or, with `several_splits`, may be all of them. The result is the same.
    """
    matrix, first, end = 0, tl.program_id(0) * tile_rows, rows
    if tiles is None:
        base = matrices.to(tl.int64)
    else:
        tile = tiles + 3 * tl.program_id(0)
        matrix, first, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        base = tl.load(matrices + matrix, first < end, 0)
        if base == 0:  # the tile is spare, or another launch has the matrices of another layout
            return
    places = (first + tl.arange(0, tile_rows)).to(tl.int64)
    real = places < end
    if order is not None:
        places = tl.load(order + places, real, 0).to(tl.int64)
    if tiles is None:  # offsets of 32 bits spare the highest tile some registers
        x += first.to(tl.int64) * x_stride
        x_rows = tl.arange(0, tile_rows) * x_stride
    else:
        x_rows = places // share * x_stride
    if bias is not None:
        bias += matrix * bias_stride
    _multiply_tile(
        x=x,
        x_rows=x_rows,
        real=real,
        out=out,
        places=places,
        out_stride=out_stride,
        base=base,
        bias=bias,
        partials=partials,
        arrivals=arrivals,
        slot=tl.program_id(0) * tl.num_programs(1) + tl.program_id(1),
        output_tile=tl.program_id(1),
        split=tl.program_id(2),
        outputs=outputs,
        own_inputs=own_inputs,
        layout=layout,
        operands=operands,
        tile_outputs=tile_outputs,
        tile_inputs=tile_inputs,
        split_inputs=split_inputs,
        several_splits=several_splits,
        activation=activation,
        gated=gated,
        add=add,
    )


@triton.jit(do_not_specialize=["rows", "out_stride"], do_not_specialize_on_alignment=["out"])
def multiply_parts(
    x,
    out,
    matrices,
    bias,
    partials,
    arrivals,
    rows,
    x_stride,
    out_stride,
    parts: tl.constexpr,
    operands: tl.constexpr,
    tile_rows: tl.constexpr,
    activation: tl.constexpr,
    add: tl.constexpr,
):
    """Multiplies one tile of rows by a matrix whose parts differ in format. `matrices` is a tuple of their data.

    Each program does what one of `multiply` would do for its part, and so gives the same bits.
    """
    places = tl.arange(0, tile_rows)
    for index in tl.static_range(len(matrices)):
        _multiply_part(
            x=x,
            x_rows=places * x_stride,
            real=places < rows,
            out=out,
            places=places.to(tl.int64),
            out_stride=out_stride,
            base=matrices[index].to(tl.int64),
            bias=bias,
            partials=partials,
            arrivals=arrivals,
            part=_part(parts, index),
            operands=operands,
            activation=activation,
            add=add,
        )


@triton.constexpr_function
def _part(parts, index):
    return parts.each[index]


@triton.jit
def _multiply_part(
    x,
    x_rows,
    real,
    out,
    places,
    out_stride,
    base,
    bias,
    partials,
    arrivals,
    part: tl.constexpr,
    operands: tl.constexpr,
    activation: tl.constexpr,
    add: tl.constexpr,
):
    """Multiplies one split of one tile of the part, if this program is among the part's."""
    layout: tl.constexpr = part.layout
    program = tl.program_id(0) - part.first_program
    if bias is not None:
        bias += part.column
    if (program >= 0) & (program < part.programs):
        _multiply_tile(
            x=x,
            x_rows=x_rows,
            real=real,
            out=out + part.column,
            places=places,
            out_stride=out_stride,
            base=base,
            bias=bias,
            partials=partials + part.first_partial,
            arrivals=arrivals + part.first_arrival,
            slot=program % part.tiles,
            output_tile=program % part.tiles,
            split=program // part.tiles,
            outputs=part.outputs,
            own_inputs=part.split_inputs,
            layout=layout,
            operands=operands,
            tile_outputs=part.tile_outputs,
            tile_inputs=part.tile_inputs,
            split_inputs=part.split_inputs,
            several_splits=False,
            activation=activation,
            gated=False,
            add=add,
        )


@triton.jit
def _multiply_tile(
    x,
    x_rows,
    real,
    out,
    places,
    out_stride,
    base,
    bias,
    partials,
    arrivals,
    slot,
    output_tile,
    split,
    outputs,
    own_inputs,
    layout: tl.constexpr,
    operands: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    split_inputs: tl.constexpr,
    several_splits: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    add: tl.constexpr,
):
    """Does one program's work, as `multiply` describes it, with the matrix at the address `base`.

    The `real` rows begin at `x_rows` in `x`, and go to the rows `places` of `out`. `slot` is the tile's place in
    `partials` and `arrivals`.
    """
    tile_rows: tl.constexpr = real.shape[0]

    # A thread has the dot's rows i and i + 8. They stand for neighbouring outputs, whose factors can share a word.
    across = tl.arange(0, tile_outputs)
    own = _matrix_rows(across // 16 * 16 + across % 8 * 2 + across // 8 % 2, output_tile, outputs, tile_outputs, gated)
    even = _matrix_rows(tl.arange(0, tile_outputs // 2) * 2, output_tile, outputs, tile_outputs, gated) // 2 * 2

    begin = split * own_inputs
    stop = tl.minimum(begin + own_inputs, layout.inputs)
    stepped: tl.constexpr = _stepped_inputs(layout, operands)
    sums = tl.full([tile_outputs, tile_rows], 0.0, tl.float32)
    earlier = sums  # the splits before the present one
    if stepped > 0:
        for step in range(begin // tile_inputs, (tl.minimum(stop, stepped) + tile_inputs - 1) // tile_inputs):
            at = step * tile_inputs
            if layout.floats:
                weights = _floats(base, own, at, layout, operands, tile_inputs)
            else:
                weights = step_values(base, own, even, at, layout, operands)
            inputs = _inputs(x, x_rows, real, at, tile_inputs, stepped)
            sums = tl.dot(weights, inputs.to(operands), sums, input_precision="ieee")
            if several_splits:
                earlier, sums = _end_split(earlier, sums, tl.minimum(at + tile_inputs, stepped), split_inputs)
    if stepped < layout.inputs:
        for start in tl.range(tl.maximum(begin, stepped), stop, _ELEMENT_STEP, num_stages=1):
            columns = tl.minimum(start + tl.arange(0, _ELEMENT_STEP), layout.inputs - 1)
            values = values_at(base, own, columns, layout).to(operands)
            rest = _inputs(x, x_rows, real, start, _ELEMENT_STEP, layout.inputs)
            sums = tl.dot(values, rest.to(operands), sums, input_precision="ieee")
            if several_splits:
                earlier, sums = _end_split(earlier, sums, start + _ELEMENT_STEP, split_inputs)
    if several_splits:
        sums += earlier
    sums = tl.reshape(sums, [tile_outputs // 16, 2, 8, tile_rows])
    sums = tl.reshape(tl.permute(sums, [3, 0, 2, 1]), [tile_rows, tile_outputs])  # with the outputs in their order

    finishes = True
    if partials is not None:
        splits: tl.constexpr = (layout.inputs - 1) // split_inputs + 1
        if own_inputs < layout.inputs:
            sums, finishes = _gather_splits(sums, partials, arrivals, slot, split, real, splits)
    if finishes:
        _finish(sums, out + places * out_stride, real, bias, output_tile, outputs, activation, gated, add)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["tokens"])
def look_up(
    tokens, out, matrix, count, scale, layout: tl.constexpr, tile_rows: tl.constexpr, tile_inputs: tl.constexpr
):
    """Writes the matrix's row for each token, times `scale`, in float32."""
    base = matrix.to(tl.int64)
    places = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    real = places < count
    rows = tl.load(tokens + places, real, 0)
    at = tl.program_id(1) * tile_inputs
    columns = at + tl.arange(0, tile_inputs)
    inside = columns < layout.inputs
    if layout.floats:
        values = _floats(base, rows, at, layout, tl.float32, tile_inputs)
    else:
        values = values_at(base, rows, tl.minimum(columns, layout.inputs - 1), layout)
    if layout.order_at:
        columns = tl.load(pointer(base + layout.order_at, tl.int32) + columns, inside, 0)
    targets = out + (places.to(tl.int64) * layout.inputs)[:, None] + columns[None, :]
    tl.store(targets, values * scale, real[:, None] & inside[None, :])


@triton.constexpr_function
def _stepped_inputs(layout, operands):
    """Returns how many leading inputs are read in whole steps. The others are read one by one."""
    if layout.floats:
        return layout.inputs
    return 0 if operands == tl.float32 else layout.whole


@triton.jit
def _matrix_rows(across, output_tile, outputs, tile_outputs: tl.constexpr, gated: tl.constexpr):
    """Returns the matrix's row for places across this program's tile. Past its outputs, it gives the last one."""
    width: tl.constexpr = tile_outputs // 2 if gated else tile_outputs
    return tl.minimum(output_tile * width + across % width, outputs - 1) + across // width * outputs


@triton.jit
def _floats(base, rows, at, layout: tl.constexpr, dtype: tl.constexpr, count: tl.constexpr):
    """Returns [rows, count] of a matrix of floats, from the column `at` on."""
    columns = at + tl.arange(0, count)
    index = (rows.to(tl.int64) * layout.inputs)[:, None] + columns[None, :]
    return floats_at(base, index, (columns < layout.inputs)[None, :], layout.floats, dtype)


@triton.jit
def _inputs(x, x_rows, real, at, count: tl.constexpr, end: tl.constexpr):
    """Returns what the columns from `at` on multiply, as [count, rows]. From the column `end` on, that is zero."""
    columns = tl.arange(0, count)
    wanted = real[None, :]
    if end // count * count < end:
        wanted &= (at + columns < end)[:, None]
    return tl.load(x + at + (x_rows[None, :] + columns[:, None]), wanted, 0.0)


@triton.jit
def _end_split(earlier, sums, reached, split_inputs: tl.constexpr):
    """Adds a split's sums to the earlier ones and begins again, if it ends at the input that has been reached."""
    if reached % split_inputs == 0:
        earlier += sums
        sums = tl.full(sums.shape, 0.0, tl.float32)
    return earlier, sums


@triton.jit
def _gather_splits(sums, partials, arrivals, slot, own_split, real, splits: tl.constexpr):
    """Stores this split's sums. The tile's last program to arrive adds all in order, and gets True with the total.

    That program also resets the tile's count, for the next launch.
    """
    size: tl.constexpr = sums.shape[0] * sums.shape[1]
    within = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    first = partials + slot * splits * size + within
    tl.store(first + own_split * size, sums, real[:, None])
    tl.debug_barrier()  # every thread's stores come before the one thread's count
    last = tl.atomic_add(arrivals + slot, 1, sem="acq_rel", scope="gpu") == splits - 1
    if last:
        tl.store(arrivals + slot, 0)
        sums = tl.full(sums.shape, 0.0, tl.float32)
        for split in tl.range(splits, num_stages=1, loop_unroll_factor=splits if size <= 1024 else 2):
            sums += tl.load(first + split * size, real[:, None], 0.0, cache_modifier=".cg")
    return sums, last


@triton.jit
def _finish(
    sums, out_rows, real, bias, output_tile, outputs, activation: tl.constexpr, gated: tl.constexpr, add: tl.constexpr
):
    """Adds the bias to sums of [rows, outputs], applies the activation, and stores the result or adds it."""
    width: tl.constexpr = sums.shape[1] // 2 if gated else sums.shape[1]
    columns = output_tile * width + tl.arange(0, width)
    live = columns < outputs
    if gated:
        result, up = tl.split(tl.permute(tl.reshape(sums, [sums.shape[0], 2, width]), [0, 2, 1]))
    else:
        result, up = sums, sums
    if bias is not None:
        result += tl.load(bias + columns, live, 0.0)[None, :]
        if gated:
            up += tl.load(bias + outputs + columns, live, 0.0)[None, :]
    if activation is not None:
        result = apply_activation(result, up, activation)
    targets = out_rows[:, None] + columns[None, :]
    wanted = real[:, None] & live[None, :]
    if add:
        result += tl.load(targets, wanted, 0.0).to(tl.float32)
    tl.store(targets, result.to(targets.dtype.element_ty), wanted)
