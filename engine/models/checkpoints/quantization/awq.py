"""AWQ, as AutoAWQ and GPTQModel write it."""

from functools import cache
from typing import TYPE_CHECKING

from config.errors import StartupError
from engine.models.checkpoints.quantization.encoding import (
    IntegerEncoding,
    UnsupportedError,
    checked_bits,
    checked_group,
)
from engine.models.checkpoints.quantization.scheme import (
    Options,
    Rule,
    Scheme,
    everything,
    is_embeddings,
    is_head,
)
from engine.models.checkpoints.shards import INT32S, SCALES

if TYPE_CHECKING:
    import torch

    from engine.kernels.weight import Quantized
    from engine.models.checkpoints.quantization.matrix_tensors import MatrixTensors

_NIBBLE_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # which of a word's eight outputs each nibble holds, from the lowest


def scheme(options: Options) -> Scheme:
    packing = str(options.get("version") or options.get("checkpoint_format") or options.get("format") or "gemm")
    if packing.lower() != "gemm":
        raise UnsupportedError(f"AWQ in the {packing} packing")
    if options.get("backend") == "llm-awq":
        raise UnsupportedError("AWQ in llm-awq's packing")
    if not options.get("zero_point", True):
        raise UnsupportedError("AWQ without zero points")
    bits = checked_bits("AWQ", options.get("bits", options.get("w_bit", 4)), (4,))
    group = checked_group("AWQ", options.get("group_size", options.get("q_group_size")) or 128)
    encoding = Awq(name="AWQ 4-bit", bits=bits, group=group, symmetric=False, scale="float16")
    skipped_parts = [str(part) for part in options.get("modules_to_not_convert") or ()]

    def is_skipped(module: str) -> bool:
        return any(part in module for part in skipped_parts)

    return Scheme([Rule(everything, encoding)], skips=[is_embeddings, is_head, is_skipped])


class Awq(IntegerEncoding):
    """AWQ's GEMM packing, which is [inputs, outputs] with eight outputs to a word."""

    def read(self, tensors: "MatrixTensors") -> "Quantized":
        rows = tensors.rows
        if rows % 8:
            raise StartupError(f"The config implies {rows} outputs for {tensors.name}, but AWQ packs them in eights.")
        # Every row of ours is spread over the whole tensor, so that is read once and kept.
        words = cache(tensors.get(".qweight", INT32S, (tensors.inputs, rows // 8)).whole)
        scales = tensors.get(".scales", SCALES, (tensors.groups, rows)).whole().T.contiguous()
        packed_zeros = tensors.get(".qzeros", INT32S, (tensors.groups, rows // 8)).whole()
        zeros = tensors.unpack_transposed(packed_zeros, _NIBBLE_OUTPUTS)

        def codes(start: int, stop: int) -> "torch.Tensor":
            return tensors.unpack_transposed(words()[:, start // 8 : (stop + 7) // 8], _NIBBLE_OUTPUTS)[: stop - start]

        return tensors.integer_matrix(codes, scales, tensors.offsets(scales, zeros))
