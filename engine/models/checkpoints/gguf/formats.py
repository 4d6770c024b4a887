"""The format in which each of GGUF's quantized types is held. Needs no torch."""

from typing import Any

from engine.kernels.quantized_format import E2M1_TWICE, Format

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Fields that several formats share.
_K: dict[str, Any] = {"block": 256, "fine_scale": "int8"}  # the K-quants' blocks
_MINIMUMS: dict[str, Any] = {"offset": "float16", "fine_offset": "int8"}
_GRID: dict[str, Any] = _K | {"bits": 4, "scale": "float32"}


def _signed(*sizes: int) -> tuple[int, ...]:
    """The table in which a code's low three bits choose one of the sizes, and its fourth makes that negative."""
    half = sizes + (0,) * (8 - len(sizes))
    return half + tuple(-size for size in half)


_IQ2 = _signed(8, 25, 43)
# In eighths: -1, 0 and 1 shifted up by one, and from the code 8 on shifted down.
_IQ1 = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)
_FORMATS = [
    Format(name="Q4_0", bits=4, zero=8),
    Format(name="Q4_1", bits=4, offset="float16"),
    Format(name="Q5_0", bits=5, zero=16),
    Format(name="Q5_1", bits=5, offset="float16"),
    Format(name="Q8_0", bits=8, zero=128),
    Format(name="Q2_K", bits=2, group=16, **_K, **_MINIMUMS),
    Format(name="Q3_K", bits=3, zero=4, group=16, **_K),
    Format(name="Q4_K", bits=4, **_K, **_MINIMUMS),
    Format(name="Q5_K", bits=5, **_K, **_MINIMUMS),
    Format(name="Q6_K", bits=6, zero=32, group=16, **_K),
    Format(name="IQ4_NL", bits=4, table=_IQ4),
    Format(name="IQ4_XS", bits=4, table=_IQ4, **_K),
    Format(name="MXFP4", bits=4, table=E2M1_TWICE, scale="bfloat16"),
    Format(name="NVFP4", bits=4, table=E2M1_TWICE, block=None, group=16, fine_scale="float8_e4m3fn"),
    Format(name="TQ2_0", bits=2, zero=1, block=256),
    Format(name="TQ1_0", bits=2, zero=1, block=256),
    Format(name="IQ1_S", bits=2, offset="float32", fine_offset="int8", **_K),
    Format(name="IQ1_M", table=_IQ1, group=16, **_GRID),
    Format(name="IQ2_XXS", table=_IQ2, **_GRID),
    Format(name="IQ2_XS", table=_IQ2, group=16, **_GRID),
    Format(name="IQ2_S", table=_IQ2, group=16, **_GRID),
    Format(name="IQ3_XXS", table=_signed(4, 12, 20, 28, 36, 44, 52, 62), **_GRID),
    Format(name="IQ3_S", bits=4, table=_signed(1, 3, 5, 7, 9, 11, 13, 15), **_K),
]

FORMATS = {each.name: each for each in _FORMATS}
