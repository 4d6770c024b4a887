"""The signed integers of compressed-tensors: packed in words with the middle code added, or one to a byte."""

from collections.abc import Callable

import torch

from engine.kernels.weight import Quantized
from engine.models.checkpoints.layouts.bit_fields import unpack, word_count
from engine.models.checkpoints.layouts.integer_matrix import group_order, integer_matrix, offsets_of
from engine.models.checkpoints.layouts.matrix_tensors import SCALES, WORDS, MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding

_ZEROS = "_zero_point"


def read_packed(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    words = tensors.get("_packed", WORDS, (tensors.rows, word_count(tensors.inputs, encoding.bits)))
    return _matrix(
        tensors, encoding, lambda start, stop: unpack(words.rows(start, stop), encoding.bits, tensors.inputs)
    )


def read_bytes(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    signed = tensors.get("", ("I8",), (tensors.rows, tensors.inputs))
    return _matrix(tensors, encoding, lambda start, stop: _unsigned(signed.rows(start, stop), encoding.bits))


def _matrix(tensors: MatrixTensors, encoding: Encoding, codes: Callable[[int, int], torch.Tensor]) -> Quantized:
    scales = tensors.factors("_scale", SCALES, encoding)
    offsets = None if encoding.symmetric else offsets_of(scales, _zeros(tensors, encoding), encoding.bits)
    return integer_matrix(tensors, encoding, codes, scales, offsets, group_order(tensors, "_g_idx", encoding))


def _zeros(tensors: MatrixTensors, encoding: Encoding) -> torch.Tensor:
    if tensors.dtype(_ZEROS) not in WORDS:
        return _unsigned(tensors.factors(_ZEROS, ("I8",), encoding), encoding.bits)
    words = tensors.get(_ZEROS, WORDS, (word_count(tensors.rows, encoding.bits), tensors.groups(encoding))).whole()
    return unpack(words.T.contiguous(), encoding.bits, tensors.rows).T


def _unsigned(signed: torch.Tensor, bits: int) -> torch.Tensor:
    return signed.view(torch.uint8).add_(1 << bits - 1).bitwise_and_((1 << bits) - 1)
