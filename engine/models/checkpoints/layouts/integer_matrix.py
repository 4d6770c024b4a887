"""What the layouts of integer codes have in common: zero points, and inputs in the order of their groups."""

from collections.abc import Callable
from typing import cast

import torch

from config.errors import StartupError
from engine.kernels.quantized_format import ScaleType
from engine.kernels.weight import Codes, Quantized
from engine.models.checkpoints.layouts.matrix_tensors import MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding


def scale_type(scales: torch.Tensor) -> ScaleType:
    return cast(ScaleType, str(scales.dtype).removeprefix("torch."))


def offsets_of(scales: torch.Tensor, zeros: torch.Tensor, bits: int) -> torch.Tensor | None:
    """None where every zero point is the middle code."""
    return None if (zeros == 1 << bits - 1).all() else scales.float().mul(zeros).neg_()


def group_order(tensors: MatrixTensors, ending: str, encoding: Encoding) -> torch.Tensor | None:
    """With act-order, a tensor names each input's group. Sorted by that, the inputs of a group are neighbours."""
    if encoding.group is None or not tensors.has(ending):
        return None
    groups = tensors.get(ending, ("I32", "I64"), (tensors.inputs,)).whole().long()
    in_order = torch.arange(tensors.inputs) // encoding.group
    if torch.equal(groups, in_order) or (groups == -1).all():  # compressed-tensors marks an unused one with -1
        return None
    ordered, order = groups.sort(stable=True)
    if not torch.equal(ordered, in_order):
        raise StartupError(f"{tensors.full_name(ending)} does not put {encoding.group} inputs in each group.")
    return order


def integer_matrix(
    tensors: MatrixTensors,
    encoding: Encoding,
    codes: Callable[[int, int], torch.Tensor],
    scales: torch.Tensor,
    offsets: torch.Tensor | None,
    order: torch.Tensor | None = None,
) -> Quantized:
    """`codes` gives some rows with their inputs in the model's order. The factors are [rows, groups]."""
    form = encoding.format(scale_type(scales), symmetric=offsets is None)

    def read(start: int, stop: int) -> Codes:
        piece = codes(start, stop)
        if order is not None:
            piece = torch.from_numpy(piece.numpy().take(order.numpy(), 1, mode="wrap"))
        own = scales[start:stop].contiguous(), None if offsets is None else offsets[start:stop].contiguous()
        if form.fine_scale is None:
            return Codes(piece, *own)
        ones = torch.ones(stop - start, 1)
        return Codes(piece, ones, None if offsets is None else ones, *own)

    return Quantized(form, (tensors.rows, tensors.inputs), read, order)
