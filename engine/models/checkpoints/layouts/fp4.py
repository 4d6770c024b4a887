"""NVFP4 and MXFP4: two E2M1 codes to a byte. Our table holds twice their values, so each scale is halved."""

from collections.abc import Callable

import torch

from engine.kernels.weight import Codes, Quantized
from engine.models.checkpoints.layouts.bit_fields import unpack, word_count
from engine.models.checkpoints.layouts.matrix_tensors import EXPONENTS, SCALES, WORDS, MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding


def read_nvfp4(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    """ModelOpt stores the matrix's scale, and compressed-tensors stores its inverse."""
    codes = _codes(tensors, encoding)
    fine = tensors.get("_scale", ("F8_E4M3",), (tensors.rows, tensors.groups(encoding)))
    inverse = tensors.has("_packed")
    stored = tensors.factors("_global_scale" if inverse else "_scale_2", SCALES, encoding._replace(group=None)).float()
    scales = 0.5 / stored if inverse else 0.5 * stored
    return Quantized(
        encoding.format("float32", symmetric=True),
        (tensors.rows, tensors.inputs),
        lambda start, stop: Codes(codes(start, stop), scales[start:stop], fine_scales=fine.rows(start, stop)),
    )


def read_mxfp4(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    codes = _codes(tensors, encoding)
    endings = ["_scales"] if tensors.has("_blocks") else ["_scale", "_scale_inv", ".scales", ".scale"]
    exponents = tensors.get(tensors.first_of(*endings), EXPONENTS, (tensors.rows, tensors.groups(encoding)))
    return Quantized(
        encoding.format("bfloat16", symmetric=True),
        (tensors.rows, tensors.inputs),
        lambda start, stop: Codes(codes(start, stop), (exponents.rows(start, stop).float() - 128).exp2().bfloat16()),
    )


def _codes(tensors: MatrixTensors, encoding: Encoding) -> Callable[[int, int], torch.Tensor]:
    rows, inputs, ending = tensors.rows, tensors.inputs, tensors.first_of("", "_packed", "_blocks")
    if ending == "_blocks":
        stored = tensors.get(ending, ("U8",), (rows, tensors.groups(encoding), 16))
    elif tensors.dtype(ending) in WORDS:
        stored = tensors.get(ending, WORDS, (rows, word_count(inputs, 4)))
    else:
        stored = tensors.get(ending, ("U8", "I8"), (rows, -(-inputs // 2)))
    return lambda start, stop: unpack(stored.rows(start, stop), 4, inputs)
