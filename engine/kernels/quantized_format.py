"""How a matrix that arrives quantized holds its values. Needs no torch, since the front end plans with it."""

from typing import Literal

import msgspec

ScaleType = Literal["float32", "bfloat16", "float16", "int8", "float8_e4m3fn"]
_SCALE_BYTES = {None: 0, "float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "float8_e4m3fn": 1}
UNIT = 32  # inputs. A row is padded to a multiple of this.
E2M1_TWICE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # the table of MXFP4 and NVFP4


class Format(msgspec.Struct, frozen=True, kw_only=True):
    """How a quantized matrix's codes and factors make its values.

    A value is `scale * fine_scale * number + offset * fine_offset`, where an absent fine factor is 1. The number is
    `code - zero`, or `table[code]`, or with `fp8` the code read as a float8_e4m3fn. A block of a row has one scale and
    one offset, and each group in it has its own fine factors.
    """

    name: str  # as users know it
    bits: Literal[2, 3, 4, 5, 6, 8]
    zero: int = 0
    table: tuple[int, ...] = ()  # 16 signed bytes, for 4 bits
    fp8: bool = False  # takes neither offsets nor fine factors
    block: int | None = UNIT  # a multiple of UNIT, or None for the whole row. A row's last block may be shorter.
    scale: ScaleType = "float16"
    offset: ScaleType | None = None
    group: Literal[16, 32] = 32
    fine_scale: ScaleType | None = None
    fine_offset: ScaleType | None = None

    def __post_init__(self) -> None:
        assert not (self.offset and self.zero), "the kernels take an offset or a zero, and not both"

    def row_bytes(self, inputs: int) -> int:
        """Returns the bytes that a row takes once it is packed."""
        padded = -(-inputs // UNIT) * UNIT
        blocks = -(-inputs // (self.block or inputs))
        coarse = _SCALE_BYTES[self.scale] + _SCALE_BYTES[self.offset]
        fine = _SCALE_BYTES[self.fine_scale] + _SCALE_BYTES[self.fine_offset]
        return padded * self.bits // 8 + blocks * coarse + padded // self.group * fine


class FormatTotal(msgspec.Struct, frozen=True):
    """How many of a model's weights arrive in one format, and the bytes that they take."""

    format: Format
    weights: int
    packed_bytes: int  # the sum of their rows' `row_bytes`
    vocabulary: bool = False  # the embeddings or the head, and not the layers
