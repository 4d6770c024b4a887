"""Formats of quantized safetensors, beside those of GGUF."""

from engine.kernels.quantized_format import E2M1_TWICE, Format

OTHERS = [
    Format(name="zero points", bits=4, block=128, offset="float32"),
    Format(name="8 bits with offsets", bits=8, block=64, scale="bfloat16", offset="bfloat16"),
    Format(name="a scale for each row", bits=8, zero=128, block=None, scale="float32"),
    Format(name="groups of 16", bits=8, zero=127, block=None, group=16, fine_scale="float16"),
    Format(name="3 bits", bits=3, zero=4, block=96),
    Format(name="fp4", bits=4, table=E2M1_TWICE, block=None, scale="float32", group=16, fine_scale="float8_e4m3fn"),
    Format(name="fp8 in blocks", bits=8, fp8=True, block=128, scale="float32"),
    Format(name="fp8 in rows", bits=8, fp8=True, block=None, scale="bfloat16"),
]
BY_NAME = {form.name: form for form in OTHERS}
