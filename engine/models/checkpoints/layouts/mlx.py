"""MLX's affine packing: each row a stream of codes, with a scale and an offset for each group."""

import torch

from engine.kernels.weight import Quantized
from engine.models.checkpoints.layouts.bit_fields import unpack, word_count
from engine.models.checkpoints.layouts.integer_matrix import integer_matrix
from engine.models.checkpoints.layouts.matrix_tensors import SCALES, WORDS, MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding


def read(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    words = tensors.get("", WORDS, (tensors.rows, word_count(tensors.inputs, encoding.bits)))
    scales = tensors.factors(".scales", SCALES, encoding)
    offsets = tensors.factors(".biases", (tensors.dtype(".scales"),), encoding)

    def codes(start: int, stop: int) -> torch.Tensor:
        return unpack(words.rows(start, stop), encoding.bits, tensors.inputs)

    return integer_matrix(tensors, encoding, codes, scales, offsets)
