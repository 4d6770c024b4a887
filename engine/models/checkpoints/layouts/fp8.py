"""FP8 codes, with a scale for the matrix, for each row or for each block."""

import torch

from engine.kernels.weight import Codes, Quantized
from engine.models.checkpoints.layouts.integer_matrix import scale_type
from engine.models.checkpoints.layouts.matrix_tensors import EXPONENTS, SCALES, MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding


def read(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    codes = tensors.get("", ("F8_E4M3",), (tensors.rows, tensors.inputs))
    # A weight_scale_inv multiplies the codes like any other scale. It is the inverse of what made them.
    scales = tensors.factors(tensors.first_of("_scale", "_scale_inv", ".scale"), SCALES + EXPONENTS, encoding)
    if scales.dtype == torch.uint8:
        scales = (scales.float() - 127).exp2().bfloat16()
    return Quantized(
        encoding.format(scale_type(scales), symmetric=True),
        (tensors.rows, tensors.inputs),
        lambda start, stop: Codes(codes.rows(start, stop).view(torch.uint8), scales[start:stop]),
    )
