"""How one matrix is quantized in a safetensors checkpoint."""

from typing import Any, Literal, NamedTuple

from engine.kernels.quantized_format import E2M1_TWICE, UNIT, Format, ScaleType

Layout = Literal["awq", "gptq", "mlx", "packed_integers", "integers", "fp8", "nvfp4", "mxfp4"]  # of its tensors
_SMALL_GROUP = 16


class UnsupportedError(Exception):
    """Completes "its weights are quantized with"."""


class Encoding(NamedTuple):
    layout: Layout
    name: str  # as users know it
    bits: Literal[2, 3, 4, 5, 6, 8]
    group: int | None = None  # the inputs that share a scale, or None for all
    group_rows: int = 1  # the outputs that do
    symmetric: bool = True
    scale: ScaleType | None = None  # the usual type of its scales, or None for the model's own
    zeros_less_one: bool = False

    def format(self, scale: ScaleType, symmetric: bool) -> Format:
        """For scales of this type, where the layout leaves that open."""
        if self.layout == "nvfp4":
            fine: dict[str, Any] = {"block": None, "group": _SMALL_GROUP, "fine_scale": "float8_e4m3fn"}
            return Format(name=self.name, bits=4, table=E2M1_TWICE, scale="float32", **fine)
        if self.layout == "mxfp4":
            return Format(name=self.name, bits=4, table=E2M1_TWICE, scale="bfloat16")
        if self.layout == "fp8":
            return Format(name=self.name, bits=8, fp8=True, block=self.group, scale=scale)
        # Only float32 holds the product of a scale and a zero point exactly. MLX stores the offset itself.
        offset: ScaleType | None = None if symmetric else scale if self.layout == "mlx" else "float32"
        factors: dict[str, Any] = {"block": self.group, "scale": scale, "offset": offset}
        if self.group == _SMALL_GROUP:  # less than a block, so they are fine factors under a scale of 1
            factors = {"block": None, "scale": "float32", "offset": offset and "float32"}
            factors |= {"group": _SMALL_GROUP, "fine_scale": scale, "fine_offset": offset}
        return Format(name=self.name, bits=self.bits, zero=symmetric << self.bits - 1, **factors)


NVFP4 = Encoding("nvfp4", "NVFP4", 4, 16)
MXFP4 = Encoding("mxfp4", "MXFP4", 4, 32)


def integers(layout: Layout, tool: str, bits: Any, widths: tuple[int, ...], group: Any, **fields: Any) -> Encoding:
    """`bits` and `group` are as a config has them, and `widths` are the bits that the layout can hold."""
    if type(bits) is not int or bits not in widths:
        raise UnsupportedError(f"{tool} at {bits!r} bits")
    group = _checked_group(tool, group, _SMALL_GROUP)
    return Encoding(layout, f"{tool} {bits}-bit", bits, group, **fields)  # type: ignore[arg-type]


def fp8(block: Any = None, scale: ScaleType | None = "float32") -> Encoding:
    """Without a block of outputs by inputs, a scale is the whole matrix's or one row's."""
    rows, inputs = checked_block("FP8", block or (1, None))
    return Encoding("fp8", "FP8", 8, _checked_group("FP8", inputs), rows, scale=scale)


def checked_block(tool: str, block: Any) -> tuple[int, Any]:
    if not isinstance(block, list | tuple) or len(block) != 2 or type(block[0]) is not int or block[0] < 1:
        raise UnsupportedError(f"{tool} in blocks of {block!r}")
    return block[0], block[1]


def _checked_group(tool: str, group: Any, also: int = UNIT) -> int | None:
    if group in (None, -1):
        return None
    if type(group) is not int or group < 1 or (group % UNIT and group != also):
        raise UnsupportedError(f"{tool} in groups of {group!r}")
    return group
