"""Reads a safetensors checkpoint, sharded or not and quantized or not, one tensor at a time."""

import math
from pathlib import Path

import torch

from config.errors import StartupError
from engine.kernels.weight import Weight
from engine.models.checkpoints.quantization.matrix_tensors import MatrixTensors, plain_name
from engine.models.checkpoints.quantization.reading import read_scheme
from engine.models.checkpoints.shards import FLOATS
from engine.models.checkpoints.tensor_files import StoredTensor, TensorFiles, misshapen

# A tensor of up to so many values is copied. Mapping one parses its file's whole header, which is long where each
# expert has tensors of its own.
_COPIED = 1 << 22


class Safetensors:
    """A `Checkpoint` in a folder of safetensors files.

    A quantized matrix goes by the name that it would have as floats. Its tensors say whether a matrix is quantized, and
    the config says how.
    """

    mixes_floats = False

    def __init__(self, folder: Path) -> None:
        self._files = TensorFiles(folder)
        self._scheme = read_scheme(folder)
        self.quantized: dict[str, StoredTensor] = {}  # each quantized matrix's tensor of codes
        for tensor in self._files.values():
            if name := plain_name(tensor):
                self.quantized[name] = tensor
        self.names = dict.fromkeys([*self._files, *self.quantized]).keys()  # a set that keeps its order
        if self.quantized and self._scheme is None:
            raise _unreadable(self.quantized[min(self.quantized)])
        # MLX adds the 1 to the norms of models with gated delta layers, and knows such files by their convolutions.
        taps = (tensor.shape for name, tensor in self._files.items() if name.endswith("linear_attn.conv1d.weight"))
        self.has_norm_offsets = any(shape[1:2] != (1,) for shape in taps)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def find(self, ending: str) -> str | None:
        names = [name for name in self.names if f".{name}".endswith(f".{ending}")]
        return min(names, key=lambda name: ("language_model" not in name, len(name)), default=None)

    def matrix(
        self, name: str, rows: int, columns: int, expert: tuple[int, int] | None = None, transposed: bool = False
    ) -> Weight:
        if name not in self.quantized:
            if expert is None:
                return self.floats(name, rows, columns)
            index, experts = expert
            if transposed and (rows == columns or self._files[name].shape[1:] != (rows, columns)):
                return self._checked(name, (experts, columns, rows)).row(index).whole().T
            return self._checked(name, (experts, rows, columns)).row(index).whole()
        encoding = self._scheme.encoding(name.removesuffix(".weight")) if self._scheme else None
        if encoding is None:
            raise _unreadable(self.quantized[name])
        return encoding.read(MatrixTensors(self._files, name, rows, columns, expert, encoding))

    def floats(self, name: str, *shape: int) -> torch.Tensor:
        if name in self.quantized:
            if len(shape) != 2:
                raise _unreadable(self.quantized[name])
            router = self.matrix(name, shape[0], shape[1])
            return router if isinstance(router, torch.Tensor) else router.widened(torch.float32)
        stored = self._checked(name, shape)
        return (stored.whole() if math.prod(shape) <= _COPIED else stored.mapped()).view(shape)

    def tensor(self, name: str) -> torch.Tensor:
        """Returns a tensor that is not quantized, in whatever shape it has. It may map the file."""
        stored = self._files[name]
        tensor = stored.mapped()
        convolution = "conv" in name and tensor.dim() == 3 and stored.dtype in FLOATS
        return tensor.mT.contiguous() if convolution and self._scheme and self._scheme.channels_last else tensor

    def _checked(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        """Returns a tensor of floats, which must have this shape."""
        stored = self._files[name]
        allowed = [shape]
        if len(shape) == 3 and shape[1] == 1:  # MLX puts a convolution's one input channel last, which moves no value
            allowed.append((shape[0], shape[2], 1))
        if stored.shape not in allowed:
            raise misshapen(name, stored.shape, shape)
        if stored.dtype not in FLOATS:
            raise _unreadable(stored)
        return stored


def _unreadable(tensor: StoredTensor) -> StartupError:
    return StartupError(f"{tensor.name} is stored as {tensor.dtype}, a quantization that the config does not describe.")
