"""Quantizes a matrix of floats on the device as it loads, for `--quantization`, into the bytes that the plan counts."""

import torch
from torch.nn.functional import pad

from engine.kernels.quantized_format import Format
from engine.kernels.weight import Codes, Quantized

INT8 = Format(name="int8", bits=8, zero=128, block=None, scale="float32")
INT4 = Format(
    name="int4", bits=4, block=None, scale="bfloat16", offset="bfloat16", fine_scale="int8", fine_offset="int8"
)
FORMAT_OF_BITS = {8: INT8, 4: INT4}
_TOP_CODE = 15
_TOP_FACTOR = 127
# How far past each end of the codes a group's extremes may be put at first, in steps. Clipping them refines the others.
_CLIPPINGS = (0.0, 0.25, 0.5, 0.75)


def quantized(weight: torch.Tensor, bits: int, device: torch.device) -> Quantized:
    """Returns the matrix in 8 or 4 bits. Each piece is quantized when it is read."""
    quantize = _int8 if bits == 8 else _int4
    outputs, inputs = weight.shape
    return Quantized(
        FORMAT_OF_BITS[bits], (outputs, inputs), lambda start, stop: quantize(weight[start:stop].to(device).float())
    )


def _int8(rows: torch.Tensor) -> Codes:
    scales = rows.abs().amax(1, keepdim=True) / _TOP_FACTOR
    return Codes((_ratio(rows, scales).round() + INT8.zero).to(torch.uint8), scales)


def _int4(rows: torch.Tensor) -> Codes:
    """Gives each group a step and a lowest value, as multiples of two factors of its row."""
    inputs = rows.shape[1]
    groups = pad(rows, (0, -inputs % INT4.group)).view(len(rows), -1, INT4.group)
    steps, lowest = _best_grids(groups)
    scales, fine_scales = _in_two_levels(steps)
    offsets, fine_offsets = _in_two_levels(lowest)
    fine_scales.clamp_(min=1)
    codes = _nearest_codes(groups, scales.float() * fine_scales, offsets.float() * fine_offsets)
    return Codes(
        codes=codes.flatten(1)[:, :inputs].to(torch.uint8),
        scales=scales[..., 0],
        offsets=offsets[..., 0],
        fine_scales=fine_scales[..., 0].to(torch.int8),
        fine_offsets=fine_offsets[..., 0].to(torch.int8),
    )


def _best_grids(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the step and the lowest value that leave each group the least squared error, among a few tries."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    mean = groups.mean(-1, keepdim=True)
    centred = groups - mean
    tried_steps = torch.stack([(high - low) / (_TOP_CODE + 2 * clipping) for clipping in _CLIPPINGS])
    codes = _nearest_codes(groups, tried_steps, (high + low - _TOP_CODE * tried_steps) / 2)
    # For each try's codes, the line through them by least squares, and how much of the group's variance that explains.
    mean_codes = codes.mean(-1, keepdim=True)
    covariances = (codes * centred).sum(-1, keepdim=True)
    steps = _ratio(covariances, (codes - mean_codes).square().sum(-1, keepdim=True))
    best = (steps * covariances).argmax(0, keepdim=True)
    return steps.gather(0, best)[0], (mean - steps * mean_codes).gather(0, best)[0]


def _in_two_levels(factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a bfloat16 for each row, and the whole numbers that it multiplies to give about these factors."""
    coarse = (factors.abs().amax(1, keepdim=True) / _TOP_FACTOR).bfloat16()
    return coarse, _ratio(factors, coarse.float()).round().clamp(-_TOP_FACTOR, _TOP_FACTOR)


def _nearest_codes(groups: torch.Tensor, steps: torch.Tensor, lowest: torch.Tensor) -> torch.Tensor:
    return _ratio(groups - lowest, steps).round().clamp(0, _TOP_CODE)


def _ratio(values: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
    """Divides, and gives 0 where that is not finite. A weight that is not finite shows in its row's scale."""
    return (values / by).nan_to_num(0.0, 0.0, 0.0)
