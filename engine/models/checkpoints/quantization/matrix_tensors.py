"""The tensors of one quantized matrix, and every operation on them that takes torch. The formats' files use these."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from config.errors import StartupError
from engine.kernels.quantized_format import Format, ScaleType
from engine.kernels.weight import Codes, Quantized
from engine.models.checkpoints.quantization.encoding import Encoding
from engine.models.checkpoints.shards import FLOATS, INT32S
from engine.models.checkpoints.tensor_files import StoredTensor, TensorFiles, misshapen

ReadRows = Callable[[int, int], torch.Tensor]  # reads the matrix's rows from a start up to a stop
_PLAIN_ENDINGS = {".qweight": ".weight", ".weight_packed": ".weight", "_proj_blocks": "_proj"}


def plain_name(tensor: StoredTensor) -> str | None:
    """Returns the name that a matrix would have as floats, if the tensor holds its codes."""
    for ending, plain in _PLAIN_ENDINGS.items():
        if tensor.name.endswith(ending):
            return tensor.name.removesuffix(ending) + plain
    if tensor.name.endswith(("weight", "_proj")) and tensor.dtype not in FLOATS:
        return tensor.name
    return None


@dataclass(frozen=True)
class MatrixTensors:
    """Finds, checks and unpacks the tensors of one quantized matrix.

    A tensor is asked for by the ending of its name. An ending that starts with a dot follows the module's name, and
    any other follows the matrix's: of `up_proj.weight`, ".scales" is `up_proj.scales` and "_scale" is
    `up_proj.weight_scale`.
    """

    files: TensorFiles
    name: str  # that the matrix would have as floats
    rows: int
    inputs: int
    expert: tuple[int, int] | None  # its index, and how many experts the tensors hold
    encoding: Encoding

    @property
    def groups(self) -> int:
        """The number of scales in a row."""
        return -(-self.inputs // (self.encoding.group or self.inputs))

    # Finding tensors

    def full_name(self, ending: str) -> str:
        stem = self.name.removesuffix(".weight") if ending.startswith(".") else self.name
        return stem + ending

    def has(self, ending: str) -> bool:
        return self.full_name(ending) in self.files

    def first_of(self, *endings: str) -> str:
        """Returns the first ending that exists. Failing all, it is the first, which `get` then reports as missing."""
        return next(filter(self.has, endings), endings[0])

    def dtype(self, ending: str) -> str:
        return self.files[self.full_name(ending)].dtype

    def get(self, ending: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> StoredTensor:
        """Returns the tensor, or this expert's part of it. It must have one of the types and one of the shapes."""
        tensor = self.files[self.full_name(ending)]
        if tensor.dtype not in dtypes:
            raise StartupError(f"{tensor.name} is stored as {tensor.dtype}, but the config implies {dtypes[0]}.")
        stack = () if self.expert is None else self.expert[1:]
        if tensor.shape not in [stack + shape for shape in shapes]:
            raise misshapen(tensor.name, tensor.shape, stack + shapes[0])
        return tensor if self.expert is None else tensor.row(self.expert[0])

    # Scales, zero points and the order of the inputs

    def factors(self, ending: str, dtypes: tuple[str, ...], grouped: bool = True) -> torch.Tensor:
        """Reads scales, offsets or zero points as [rows, groups], or unless they are `grouped`, as [rows, 1].

        The tensor has one for each group, for each block of rows and groups, or for the whole matrix.
        """
        row_blocks = -(-self.rows // self.encoding.group_rows)
        groups = self.groups if grouped else 1
        shapes: list[tuple[int, ...]] = [(row_blocks, groups), (row_blocks, 1, groups, 1)]
        if not (grouped and self.encoding.group):
            shapes += [(row_blocks,), (), (1,), (1, 1)]
        values = self.get(ending, dtypes, *shapes).whole().view(-1, groups)
        if len(values) == self.rows:
            return values
        repeats = self.encoding.group_rows if len(values) > 1 else self.rows
        return values.repeat_interleave(repeats, 0)[: self.rows]

    @staticmethod
    def scale_type(scales: torch.Tensor) -> ScaleType:
        return cast(ScaleType, str(scales.dtype).removeprefix("torch."))

    def offsets(self, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor | None:
        """Turns zero points into offsets. Returns None where every zero point is the middle code."""
        middle = 1 << (self.encoding.bits - 1)
        if (zeros == middle).all():
            return None
        return scales.float().mul(zeros).neg_()

    def group_order(self, ending: str) -> torch.Tensor | None:
        """Returns the order that makes neighbours of each group's inputs, or None if they are neighbours already.

        With act-order, the tensor with this ending names each input's group.
        """
        group = self.encoding.group
        if group is None or not self.has(ending):
            return None
        groups = self.get(ending, ("I32", "I64"), (self.inputs,)).whole().long()
        in_order = torch.arange(self.inputs) // group
        if torch.equal(groups, in_order) or (groups == -1).all():  # compressed-tensors marks an unused one with -1
            return None
        ordered, order = groups.sort(stable=True)
        if not torch.equal(ordered, in_order):
            raise StartupError(f"{self.full_name(ending)} does not put {group} inputs in each group.")
        return order

    # Unpacking codes, into one uint8 each

    def word_count(self, codes: int) -> int:
        """Returns how many 32-bit words hold so many codes."""
        return -(-codes * self.encoding.bits // 32)

    def unpack(self, words: torch.Tensor, count: int) -> torch.Tensor:
        """Unpacks into [rows, count]. Each row is a stream of codes, lowest bits first, in integers of any size."""
        bits = self.encoding.bits
        rows = len(words)
        data = words.flatten().view(torch.uint8).view(rows, -1)
        if bits == 4:
            pairs = data.to(torch.int16)
            data = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
        elif bits == 2:
            fours = data.to(torch.int32)
            data = fours.bitwise_or_(fours << 12).bitwise_or_(fours << 6).bitwise_and_(0x03030303).view(torch.uint8)
        elif bits != 8:
            data = _spread(torch.nn.functional.pad(data, (0, -data.shape[1] % bits)), bits).view(rows, -1)
        return data[:, :count].contiguous()

    @staticmethod
    def unpack_transposed(words: torch.Tensor, nibble_rows: tuple[int, ...]) -> torch.Tensor:
        """Unpacks 4-bit codes from words [columns, rows / 8] into [rows, columns].

        `nibble_rows` says which of a word's eight rows each nibble belongs to, from the lowest.
        """
        words = words.contiguous().T.contiguous()  # before unpacking, since they are an eighth as many as the codes
        codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
        for index in range(4):
            byte = (words >> (8 * index)).to(torch.uint8)
            torch.bitwise_and(byte, 15, out=codes[:, nibble_rows[2 * index]])
            torch.bitwise_right_shift(byte, 4, out=codes[:, nibble_rows[2 * index + 1]])
        return codes.flatten(0, 1)

    def unsigned(self, signed: torch.Tensor) -> torch.Tensor:
        """Turns signed bytes into codes, in place, by adding the middle code."""
        bits = self.encoding.bits
        return signed.view(torch.uint8).add_(1 << (bits - 1)).bitwise_and_((1 << bits) - 1)

    def packed_rows(self, stored: StoredTensor) -> ReadRows:
        """Returns a reader of codes, for a tensor in which each row is a stream of them."""
        return lambda start, stop: self.unpack(stored.rows(start, stop), self.inputs)

    @staticmethod
    def byte_rows(stored: StoredTensor) -> ReadRows:
        """Returns a reader of codes, for a tensor in which each byte is one."""
        return lambda start, stop: stored.rows(start, stop).view(torch.uint8)

    def fp4_rows(self) -> ReadRows:
        """Returns a reader of the codes of MXFP4 or NVFP4, under whichever name and type their tool gave them."""
        ending = self.first_of("", "_packed", "_blocks")
        if ending == "_blocks":
            stored = self.get(ending, ("U8",), (self.rows, self.groups, 16))
        elif self.dtype(ending) in INT32S:
            stored = self.get(ending, INT32S, (self.rows, self.word_count(self.inputs)))
        else:
            stored = self.get(ending, ("U8", "I8"), (self.rows, (self.inputs + 1) // 2))
        return self.packed_rows(stored)

    # Putting the matrix together

    def float_matrix(
        self, form: Format, codes: ReadRows, scales: ReadRows, fine_scales: ReadRows | None = None
    ) -> Quantized:
        """Returns a matrix whose codes are small floats."""

        def read(start: int, stop: int) -> Codes:
            fine = fine_scales(start, stop) if fine_scales else None
            return Codes(codes(start, stop), scales(start, stop), fine_scales=fine)

        return Quantized(form, (self.rows, self.inputs), read)

    def integer_matrix(
        self, codes: ReadRows, scales: torch.Tensor, offsets: torch.Tensor | None, order: torch.Tensor | None = None
    ) -> Quantized:
        """Returns a matrix whose codes are integers.

        `codes` has the inputs in the model's order, and `order` is from `group_order`. The factors are [rows, groups].
        """
        form = self.encoding.format(self.scale_type(scales), symmetric=offsets is None)

        def read(start: int, stop: int) -> Codes:
            piece = codes(start, stop)
            if order is not None:
                piece = torch.from_numpy(piece.numpy().take(order.numpy(), 1, mode="wrap"))
            piece_scales = scales[start:stop].contiguous()
            piece_offsets = None if offsets is None else offsets[start:stop].contiguous()
            if form.fine_scale is None:
                return Codes(piece, piece_scales, piece_offsets)
            ones = torch.ones(stop - start, 1)
            return Codes(
                piece,
                scales=ones,
                offsets=None if offsets is None else ones,
                fine_scales=piece_scales,
                fine_offsets=piece_offsets,
            )

        return Quantized(form, (self.rows, self.inputs), read, order)


def _spread(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpacks codes of 3, 5 or 6 bits into a byte each.

    Eight codes fill `bits` bytes. They move apart within 64 bits: by fours, by twos, and then one by one.
    """
    eights = torch.nn.functional.pad(data.view(-1, bits), (0, 8 - bits)).view(torch.int64)
    for codes in (4, 2, 1):
        run = (1 << (codes * bits)) - 1  # the mask of so many codes
        low = sum(run << shift for shift in range(0, 64, 16 * codes))
        high = (eights >> (codes * bits)).bitwise_and_(low).bitwise_left_shift_(8 * codes)
        eights.bitwise_and_(low).bitwise_or_(high)
    return eights.view(torch.uint8)
