"""Multiplies by one `Packed` matrix, or each row by its own among several. Nothing here waits for the device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import triton

from engine.kernels.cuda.matrices.grouping import FEW_ROWS, MANY_ROWS, Groups
from engine.kernels.cuda.matrices.kernel import look_up, multiply
from engine.kernels.cuda.matrices.packed import Packed, PackedLayout
from engine.kernels.cuda.pages_format import DTYPES
from engine.kernels.cuda.transfer import upload

_TILE_OUTPUTS = 64
_ENOUGH_PROGRAMS = 256
_MOST_SPLITS = 8


def product(x: torch.Tensor, matrix: Packed) -> torch.Tensor:
    """Multiplies the rows by one matrix, which is rounded to the type of `x`. The result is float32."""
    if not len(x):
        return x.new_empty((0, matrix.outputs), dtype=torch.float32)
    if matrix.layout.floats:
        if x.is_cuda and matrix.data.dtype != torch.float32:
            return torch.mm(x.to(matrix.data.dtype), matrix.data.T, out_dtype=torch.float32)
        return x.float() @ matrix.data.float().T  # torch has `out_dtype` for CUDA alone
    rows = MANY_ROWS
    splits = 1
    if len(x) <= FEW_ROWS:  # one tile of them would leave most of the device idle
        wanted = _ENOUGH_PROGRAMS // triton.cdiv(matrix.outputs, _TILE_OUTPUTS)
        rows = FEW_ROWS
        splits = max(1, min(wanted, _MOST_SPLITS, matrix.layout.inputs // 256))
    out = x.new_empty((splits, len(x), matrix.outputs), dtype=torch.float32)
    assert matrix.address is not None
    _launch(x, out[0], matrix.address, matrix.layout, matrix.outputs, None, rows, splits=splits)
    return out[0] if splits == 1 else out.sum(0)


def rows_of(matrix: Packed, tokens: torch.Tensor) -> torch.Tensor:
    """Looks up the matrix's row for each token, in float32."""
    tokens = upload(tokens, matrix.data.device)
    if matrix.layout.floats:
        return matrix.data.index_select(0, tokens).float()
    out = torch.empty(len(tokens), matrix.layout.inputs, device=tokens.device)
    grid = triton.cdiv(len(out), FEW_ROWS), triton.cdiv(out.shape[1], 128)
    look_up[grid](tokens, out, matrix.address, len(out), matrix.layout, FEW_ROWS, 128)
    return out


class Stack:
    """Several matrices, of which each row is multiplied by its own.

    They stay where they are, and the kernel finds them by their addresses.
    """

    def __init__(self, matrices: Sequence[Sequence[tuple[int, Packed]]], bias: torch.Tensor | None = None) -> None:
        """Takes each matrix as its parts, each with its first column. `bias` is [matrices, outputs]."""
        self._matrices = matrices
        self._bias = bias
        addresses: defaultdict[tuple[int, int, PackedLayout], list[int]] = defaultdict(lambda: [0] * len(matrices))
        for index, parts in enumerate(matrices):
            for column, part in parts:
                addresses[column, part.outputs, part.layout][index] = part.data.data_ptr()
                device = part.data.device
        self._launches = {key: torch.tensor(each, device=device) for key, each in addresses.items()}
        self.outputs = max(column + outputs for column, outputs, _ in addresses)

    def __call__(
        self, x: torch.Tensor, groups: Groups, share: int = 1, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Multiplies the rows as `groups` assigns them.

        Each row of `x` stands for `share` rows. A row that has no matrix is left as it was.
        """
        out = x.new_empty((len(x) * share, self.outputs), dtype=torch.float32) if add_to is None else add_to
        if not len(x):
            return out
        for (column, outputs, layout), addresses in self._launches.items():
            bias = None if self._bias is None else self._bias[:, column:]
            _launch(
                x,
                out[:, column:],
                addresses,
                layout,
                outputs,
                groups,
                groups.tile_rows,
                bias,
                share,
                add_to is not None,
            )
        return out


def _launch(
    x: torch.Tensor,
    out: torch.Tensor,
    addresses: torch.Tensor,
    layout: PackedLayout,
    outputs: int,
    groups: Groups | None,
    tile_rows: int,
    bias: torch.Tensor | None = None,
    share: int = 1,
    add: bool = False,
    splits: int = 1,
) -> None:
    tile_inputs = 128 // x.itemsize * (2 if tile_rows == FEW_ROWS else 1)
    tiles = len(groups.tiles) if groups else triton.cdiv(len(out), tile_rows)
    multiply[tiles, triton.cdiv(outputs, _TILE_OUTPUTS), splits](
        x,
        out,
        addresses,
        groups.tiles if groups else None,
        groups.order if groups else None,
        bias,
        len(out),
        outputs,
        x.stride(0),
        out.stride(0),
        share=share,
        layout=layout,
        operands=DTYPES[x.dtype],
        tile_rows=tile_rows,
        tile_outputs=_TILE_OUTPUTS,
        tile_inputs=tile_inputs,
        steps=triton.cdiv(layout.inputs, tile_inputs * splits),
        add=add,
        num_warps=4,
        num_stages=3,
    )
