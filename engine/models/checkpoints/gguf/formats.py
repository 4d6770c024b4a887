"""The format in which each of GGUF's quantized types is held. Needs no torch."""

from typing import Any

from engine.kernels.quantized_format import E2M1_TWICE, Format

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_K: dict[str, Any] = {"block": 256, "fine_scale": "int8"}
_MINIMUMS: dict[str, Any] = {"offset": "float16", "fine_offset": "int8"}
_EXACT = [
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
]
# These hold under 3.5 bits for each weight, so 5 bits add little to their own error.
_COARSE = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0"]

FORMATS = {each.name: each for each in _EXACT} | {
    name: Format(name=name, bits=5, zero=16, exact=False) for name in _COARSE
}
