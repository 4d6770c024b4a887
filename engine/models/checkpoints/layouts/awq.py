"""AWQ's GEMM packing, which is [inputs, outputs] with eight outputs to a word."""

from functools import cache

import torch

from config.errors import StartupError
from engine.kernels.weight import Quantized
from engine.models.checkpoints.layouts.integer_matrix import integer_matrix, offsets_of
from engine.models.checkpoints.layouts.matrix_tensors import SCALES, WORDS, MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding

_OUTPUTS = ((0, 2), (4, 6), (1, 3), (5, 7))  # in the low and the high half of each byte of a word


def read(tensors: MatrixTensors, encoding: Encoding) -> Quantized:
    rows, groups = tensors.rows, tensors.groups(encoding)
    if rows % 8:
        raise StartupError(f"The config implies {rows} outputs for {tensors.name}, but AWQ packs them in eights.")
    words = cache(tensors.get(".qweight", WORDS, (tensors.inputs, rows // 8)).whole)  # any row is spread over all of it
    scales = tensors.get(".scales", SCALES, (groups, rows)).whole().T.contiguous()
    zeros = _by_output(tensors.get(".qzeros", WORDS, (groups, rows // 8)).whole())

    def codes(start: int, stop: int) -> torch.Tensor:
        return _by_output(words()[:, start // 8 : -(-stop // 8)])[: stop - start]

    return integer_matrix(tensors, encoding, codes, scales, offsets_of(scales, zeros, 4))


def _by_output(words: torch.Tensor) -> torch.Tensor:
    """Transposes the words, which are an eighth as many as the codes."""
    words = words.contiguous().T.contiguous()
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for index, (low, high) in enumerate(_OUTPUTS):
        byte = (words >> 8 * index).to(torch.uint8)
        torch.bitwise_and(byte, 15, out=codes[:, low])
        torch.bitwise_right_shift(byte, 4, out=codes[:, high])
    return codes.flatten(0, 1)
