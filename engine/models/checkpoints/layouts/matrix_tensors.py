"""Finds the tensors of one quantized matrix, and checks their types and shapes."""

from dataclasses import dataclass

import torch

from config.errors import StartupError
from engine.models.checkpoints.quantization.encoding import Encoding
from engine.models.checkpoints.shards import FLOATS
from engine.models.checkpoints.tensor_files import StoredTensor, TensorFiles, misshapen

SCALES = ("BF16", "F16", "F32")
EXPONENTS = ("U8", "F8_E8M0")  # powers of two, as their exponent plus 127
WORDS = ("I32", "U32")
_CODES = {".qweight": ".weight", ".weight_packed": ".weight", "_proj_blocks": "_proj"}


def plain_name(tensor: StoredTensor) -> str | None:
    """If the tensor holds a matrix's codes, the name that the matrix would have as floats."""
    for ending, plain in _CODES.items():
        if tensor.name.endswith(ending):
            return tensor.name.removesuffix(ending) + plain
    return tensor.name if tensor.name.endswith(("weight", "_proj")) and tensor.dtype not in FLOATS else None


@dataclass(frozen=True)
class MatrixTensors:
    """An ending that starts with a dot follows the module's name, and any other follows the matrix's."""

    files: TensorFiles
    name: str
    rows: int
    inputs: int
    expert: tuple[int, int] | None  # its index, and how many the tensors hold

    def has(self, ending: str) -> bool:
        return self.full_name(ending) in self.files

    def first_of(self, *endings: str) -> str:
        """The ending that exists. Failing all, the first, which is then reported as missing."""
        return next(filter(self.has, endings), endings[0])

    def full_name(self, ending: str) -> str:
        return (self.name.removesuffix(".weight") if ending.startswith(".") else self.name) + ending

    def dtype(self, ending: str) -> str:
        return self.files[self.full_name(ending)].dtype

    def get(self, ending: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        """It may have any of the shapes."""
        tensor = self.files[self.full_name(ending)]
        if tensor.dtype not in dtypes:
            raise StartupError(f"{tensor.name} is stored as {tensor.dtype}, but the config implies {dtypes[0]}.")
        stack = () if self.expert is None else self.expert[1:]
        if tensor.shape not in [stack + shape for shape in shapes]:
            raise misshapen(tensor.name, tensor.shape, stack + shapes[0])
        return tensor if self.expert is None else tensor.row(self.expert[0])

    def groups(self, encoding: Encoding) -> int:
        return -(-self.inputs // (encoding.group or self.inputs))

    def factors(self, ending: str, dtypes: tuple[str, ...], encoding: Encoding) -> torch.Tensor:
        """[rows, groups], from one factor for each group, for each block of rows and groups, or for the matrix."""
        rows, groups = -(-self.rows // encoding.group_rows), self.groups(encoding)
        whole_rows: list[tuple[int, ...]] = [] if encoding.group else [(rows,), (), (1,), (1, 1)]
        values = self.get(ending, dtypes, (rows, groups), (rows, 1, groups, 1), *whole_rows).whole().view(-1, groups)
        if len(values) == self.rows:
            return values
        return values.repeat_interleave(encoding.group_rows if len(values) > 1 else self.rows, 0)[: self.rows]
