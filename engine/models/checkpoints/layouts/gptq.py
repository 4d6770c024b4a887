"""GPTQ's packing, which is [inputs, outputs] with several inputs to a word."""

from functools import cache

import torch

from engine.kernels.weight import Quantized
from engine.models.checkpoints.layouts.bit_fields import unpack, word_count
from engine.models.checkpoints.layouts.integer_matrix import group_order, integer_matrix, offsets_of
from engine.models.checkpoints.layouts.matrix_tensors import SCALES, WORDS, MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding


def read(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    rows, inputs, bits, groups = tensors.rows, tensors.inputs, encoding.bits, tensors.groups(encoding)
    words = cache(tensors.get(".qweight", WORDS, (word_count(inputs, bits), rows)).whole)  # a row is spread over it
    scales = tensors.get(".scales", SCALES, (groups, rows)).whole().T.contiguous()
    zeros = tensors.get(".qzeros", WORDS, (groups, word_count(rows, bits))).whole()
    if encoding.zeros_less_one and bits == 3:  # the tools store these differently, so only symmetric ones get here
        offsets = None
    else:
        if encoding.zeros_less_one:  # taken from whole words, where a zero point of 0 borrows from its neighbour
            zeros += sum(1 << at for at in range(0, 32, bits))
        offsets = offsets_of(scales, unpack(zeros, bits, rows).T, bits)

    def codes(start: int, stop: int) -> torch.Tensor:
        return unpack(words()[:, start:stop].contiguous().T.contiguous(), bits, inputs)

    return integer_matrix(tensors, encoding, codes, scales, offsets, group_order(tensors, ".g_idx", encoding))
