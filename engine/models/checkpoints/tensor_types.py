"""safetensors' names of types. Needs no torch."""

FLOATS = ("BF16", "F16", "F32", "F64")
