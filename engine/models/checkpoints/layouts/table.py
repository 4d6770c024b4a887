"""The reader of each layout."""

from collections.abc import Callable

from engine.kernels.weight import Quantized
from engine.models.checkpoints.layouts import awq, compressed_tensors, fp4, fp8, gptq, mlx
from engine.models.checkpoints.layouts.matrix_tensors import MatrixTensors
from engine.models.checkpoints.quantization.encoding import Encoding, Layout

READERS: dict[Layout, Callable[[MatrixTensors, Encoding], Quantized]] = {
    "awq": awq.read,
    "gptq": gptq.read,
    "mlx": mlx.read,
    "packed_integers": compressed_tensors.read_packed,
    "integers": compressed_tensors.read_bytes,
    "fp8": fp8.read,
    "nvfp4": fp4.read_nvfp4,
    "mxfp4": fp4.read_mxfp4,
}
