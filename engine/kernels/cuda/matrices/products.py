"""Multiplies by one `Packed` matrix, or each row by its own among several. Nothing here waits for the device.

A row's bits depend only on the matrix and the card. The number of rows chooses the tile, and whether the splits of a
sum go to several programs, and neither changes the order of any sum.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import cdiv

from engine.kernels.cuda.activation import activated
from engine.kernels.cuda.card import Card
from engine.kernels.cuda.matrices.grouping import Groups
from engine.kernels.cuda.matrices.kernel import Part, Parts, look_up, multiply, multiply_parts
from engine.kernels.cuda.matrices.packed import FLOAT32, STEP, Packed, PackedLayout
from engine.kernels.cuda.matrices.reordering import reordered_in_groups
from engine.kernels.cuda.pages_format import DTYPES
from engine.kernels.cuda.transfer import upload
from engine.kernels.interface import UNGATED, Activation

TILE_ROWS = (16, 32, 64, 128)  # each is a variant of the kernel, and the highest that a card takes serves any more
FEW_ROWS = TILE_ROWS[0]
_FEW_OUTPUTS = 64  # the least for which sm_90 takes the same MMA as in a larger tile
_PROGRAMS_EACH = 3  # that a multiprocessor needs, to have enough loads in flight
_MOST_SPLITS = 8
_MOST_PARTS = 4  # in one launch
_LEAST_SPLIT_INPUTS = 256
_LOOK_UP_INPUTS = 128


class Tile(NamedTuple):
    """What one program multiplies in one turn of its loop, and how it is compiled."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


class Epilogue(NamedTuple):
    """What is done with the sums, in this order."""

    bias: torch.Tensor | None = None  # float32, with a row for each matrix of a stack
    activation: Activation | None = None
    add: bool = False  # to what the result already holds

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation not in UNGATED


class Splits(NamedTuple):
    """How a matrix's inputs are cut into sums of their own."""

    inputs: int  # in each
    programs: int = 1  # for each tile: one for each split, or one for all
    partials: torch.Tensor | None = None  # None where there is just one split
    arrivals: torch.Tensor | None = None
    several: bool = False  # whether the variant can take all splits in one program, which costs registers


class Multiplier:
    """Multiplies by lone matrices on one card. Its launches must follow each other, as they do in one stream."""

    def __init__(self, card: Card, exact: bool) -> None:
        """Unless it is `exact`, wide products of floats are left to cuBLAS, whose sums depend on the rows."""
        self.device = card.device
        self.exact = exact
        self._card = card
        most_tiles = 4 * _PROGRAMS_EACH * card.multiprocessors  # a matrix with more is not split
        # How many splits of each tile are done.
        self._arrivals = torch.zeros(_MOST_PARTS * most_tiles, dtype=torch.int32, device=card.device)

    def __call__(
        self, x: torch.Tensor, matrix: Packed, dtype: torch.dtype, out: torch.Tensor, epilogue: Epilogue
    ) -> None:
        """Multiplies the rows by the matrix, both rounded to `dtype`, into `out`, in one launch.

        The rows must be in the order of the matrix's columns.
        """
        layout = matrix.layout
        highest = highest_tile(self._card, dtype)
        tile = _tile(next(rows for rows in TILE_ROWS if rows >= min(len(x), highest)), layout, dtype)
        split_inputs = self._split_inputs(layout)
        count = cdiv(layout.inputs, split_inputs)
        splits = Splits(split_inputs)
        if count > 1:
            tiles = cdiv(len(x), tile.rows) * cdiv(matrix.outputs, tile.outputs)
            apart = tile.rows < highest or 4 * tiles <= 3 * self._card.multiprocessors
            partials = x.new_empty(tiles * count * tile.rows * tile.outputs if apart else 1, dtype=torch.float32)
            splits = Splits(
                inputs=split_inputs,
                programs=count if apart else 1,
                partials=partials,
                arrivals=self._arrivals,
                several=tile.rows == highest,
            )
        _launch(x, out, matrix.data, None, layout, dtype, tile, splits, epilogue)

    def together(
        self, x: torch.Tensor, matrices: Sequence[Packed], dtype: torch.dtype, out: torch.Tensor, epilogue: Epilogue
    ) -> None:
        """Multiplies by the parts of a matrix in one launch, where they `go_together`. Each writes its own columns."""
        assert not epilogue.gated
        parts = []
        column = programs = partials = arrivals = 0
        for matrix in matrices:
            tile = _tile(FEW_ROWS, matrix.layout, dtype)  # whose warps and stages are the same for every layout
            split_inputs = self._split_inputs(matrix.layout)
            splits = cdiv(matrix.layout.inputs, split_inputs)
            tiles = cdiv(matrix.outputs, tile.outputs)
            part = Part(
                layout=matrix.layout,
                column=column,
                outputs=matrix.outputs,
                tile_outputs=tile.outputs,
                tile_inputs=tile.inputs,
                split_inputs=split_inputs,
                tiles=tiles,
                first_program=programs,
                programs=tiles * splits,
                first_partial=partials,
                first_arrival=arrivals,
            )
            parts.append(part)
            column += part.outputs
            programs += part.programs
            if splits > 1:
                partials += part.programs * tile.rows * tile.outputs
                arrivals += tiles
        multiply_parts[(programs,)](
            x=x,
            out=out,
            matrices=tuple(matrix.data for matrix in matrices),
            bias=epilogue.bias,
            partials=x.new_empty(max(1, partials), dtype=torch.float32),
            arrivals=self._arrivals,
            rows=len(x),
            x_stride=x.stride(0),
            out_stride=out.stride(0),
            parts=Parts(tuple(parts)),
            operands=DTYPES[dtype],
            tile_rows=tile.rows,
            activation=epilogue.activation,
            add=epilogue.add,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=False,  # as for a lone matrix
        )

    def _split_inputs(self, layout: PackedLayout) -> int:
        """Returns the inputs in a split: few enough that a single row keeps the whole card busy."""
        inputs = layout.inputs
        wanted = _PROGRAMS_EACH * self._card.multiprocessors // cdiv(layout.rows, _FEW_OUTPUTS)
        count = max(1, min(wanted, _MOST_SPLITS, inputs // _LEAST_SPLIT_INPUTS))
        steps: int = cdiv(inputs, count * STEP)
        return steps * STEP


def go_together(parts: Sequence[Packed], rows: int) -> bool:
    """Whether a matrix's parts share a launch. They must read the same inputs, and with more rows a launch is cheap."""
    return rows <= FEW_ROWS and 1 < len(parts) <= _MOST_PARTS and not any(part.layout.order_at for part in parts)


def highest_tile(card: Card, dtype: torch.dtype) -> int:
    """Returns the most rows in a tile. Only sm_90 has room for 128, as its MMA reads them from shared memory."""
    return 128 if card.capability[0] == 9 and dtype != torch.float32 else 64


def rows_of(matrix: Packed, tokens: torch.Tensor, scale: float) -> torch.Tensor:
    """Looks up the matrix's row for each token, and multiplies it by `scale`, in float32."""
    tokens = upload(tokens, matrix.data.device)
    out = torch.empty(len(tokens), matrix.layout.inputs, device=tokens.device)
    grid = cdiv(len(out), FEW_ROWS), cdiv(out.shape[1], _LOOK_UP_INPUTS)
    look_up[grid](
        tokens, out, matrix.data, len(out), float(scale), matrix.layout, FEW_ROWS, _LOOK_UP_INPUTS, num_warps=8
    )
    return out


def activates_itself(parts: Sequence[Packed], activation: Activation | None) -> bool:
    """Whether the kernel can apply this activation. A gate and its value must be in one part, and equally aligned."""
    return not Epilogue(activation=activation).gated or (len(parts) == 1 and parts[0].outputs % 4 == 0)


class Stack:
    """Several matrices, of which each row is multiplied by its own. Their sums are never split.

    They stay where they are, and the kernel finds them by their addresses.
    """

    def __init__(
        self,
        matrices: Sequence[Sequence[tuple[int, Packed]]],
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        gate: Activation | None = None,
    ) -> None:
        """Takes each matrix as its parts, each with its first column. `bias` is [matrices, outputs before `gate`]."""
        self._matrices = matrices
        self._dtype = dtype
        self._bias = bias
        self._gate = gate
        self._activates = all(activates_itself([part for _, part in parts], gate) for parts in matrices)
        addresses: defaultdict[tuple[int, int, PackedLayout], list[int]] = defaultdict(lambda: [0] * len(matrices))
        for index, parts in enumerate(matrices):
            for column, part in parts:
                addresses[column, part.outputs, part.layout][index] = part.data.data_ptr()
                device = part.data.device
        self._launches = {key: torch.tensor(each, device=device) for key, each in addresses.items()}
        self._sums = max(column + outputs for column, outputs, _ in addresses)
        self.outputs = self._sums // 2 if Epilogue(activation=gate).gated else self._sums

    def __call__(
        self,
        x: torch.Tensor,
        groups: Groups,
        share: int = 1,
        add_to: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> torch.Tensor:
        """Multiplies the rows as `groups` assigns them, into `out` or a new result of `dtype`, or adds to `add_to`.

        Each row of `x` stands for `share` rows. A row that has no matrix is left as it was.
        """
        rows = len(x) * share
        if rows and self._gate and not self._activates:
            assert out is None and add_to is None
            sums = x.new_empty((rows, self._sums), dtype=torch.float32)
            self._multiply(x, groups, share, sums, None, add=False)
            return activated(sums, None, self._gate, dtype)
        if add_to is not None:
            out = add_to
        elif out is None:
            out = x.new_empty((rows, self.outputs), dtype=dtype)
        if rows:
            self._multiply(x, groups, share, out, self._gate, add=add_to is not None)
        return out

    def _multiply(
        self, x: torch.Tensor, groups: Groups, share: int, out: torch.Tensor, gate: Activation | None, add: bool
    ) -> None:
        for (column, outputs, layout), addresses in self._launches.items():
            epilogue = Epilogue(None if self._bias is None else self._bias[:, column:], gate, add)
            tile = _tile(groups.tile_rows, layout, self._dtype)
            own = out[:, column : column + outputs]
            inputs = x
            if layout.order_at:
                inputs = reordered_in_groups(x, addresses, layout, groups, share, self._dtype)
            own_share = 1 if layout.order_at else share
            splits = Splits(layout.inputs)
            _launch(inputs, own, addresses, groups, layout, self._dtype, tile, splits, epilogue, own_share)


def _tile(rows: int, layout: PackedLayout, dtype: torch.dtype) -> Tile:
    """Returns the tile for so many rows. Up to 64, it fits the 99 KiB of shared memory of a consumer card."""
    if dtype == torch.float32:  # which has no tensor cores. A long matrix of floats is most often a router.
        narrow = layout.floats and layout.inputs >= 1024 and layout.size <= 8 << 20
        return Tile(rows, outputs=16 if narrow else 64, inputs=64, warps=4, stages=3 if rows == FEW_ROWS else 2)
    inputs = STEP // 2 if layout.floats else STEP
    if layout.floats == FLOAT32:  # or its shared memory would crowd out the programs of other parts in its launch
        inputs //= 2
    if rows == FEW_ROWS:
        return Tile(rows, _FEW_OUTPUTS, inputs, warps=4, stages=4)
    return Tile(rows, 2 * _FEW_OUTPUTS, inputs, warps=8 if rows >= 64 else 4, stages=3)


def _launch(
    x: torch.Tensor,
    out: torch.Tensor,
    matrices: torch.Tensor,
    groups: Groups | None,
    layout: PackedLayout,
    dtype: torch.dtype,
    tile: Tile,
    splits: Splits,
    epilogue: Epilogue,
    share: int = 1,
) -> None:
    if tile.rows > FEW_ROWS:  # fewer are rounded in the kernel, which spares a launch
        x = x.to(dtype)
    rows, outputs = out.shape
    row_tiles = cdiv(rows, tile.rows) if groups is None else len(groups.tiles)
    output_tiles = cdiv(2 * outputs if epilogue.gated else outputs, tile.outputs)
    multiply[row_tiles, output_tiles, splits.programs](
        x=x,
        out=out,
        matrices=matrices,
        tiles=None if groups is None else groups.tiles,
        order=None if groups is None else groups.order,
        bias=epilogue.bias,
        partials=splits.partials,
        arrivals=splits.arrivals,
        rows=rows,
        outputs=outputs,
        own_inputs=splits.inputs if splits.programs > 1 else layout.inputs,
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        bias_stride=0 if epilogue.bias is None or groups is None else epilogue.bias.stride(0),
        share=share,
        layout=layout,
        operands=DTYPES[dtype],
        tile_rows=tile.rows,
        tile_outputs=tile.outputs,
        tile_inputs=tile.inputs,
        split_inputs=splits.inputs,
        several_splits=splits.several,
        activation=epilogue.activation,
        gated=epilogue.gated,
        add=epilogue.add,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,  # or the compiler might fuse different operations in different variants
    )
