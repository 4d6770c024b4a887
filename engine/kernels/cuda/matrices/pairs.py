"""Arithmetic on pairs of 16-bit floats, each pair in a uint32, at one instruction for the two.

Triton has no such operations, so each is a line of PTX. The interpreter cannot run those, and has a plain twin of each.
"""

import math

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def constant(value, dtype):
    """Returns the pair that has this number twice. The type must hold it exactly, as a normal number."""
    exponent = math.frexp(value)[1] - 1
    mantissa = int((abs(value) / 2**exponent - 1) * 2**dtype.fp_mantissa_width)
    sign = 0x8000 if value < 0 else 0
    return (sign | exponent + dtype.exponent_bias << dtype.fp_mantissa_width | mantissa) * 0x10001


@triton.jit
def filled(like, bits: tl.constexpr):
    """Returns these 32 bits in the shape of another tensor."""
    return tl.full(like.shape, bits, tl.uint32)


@triton.jit
def twice(values, dtype: tl.constexpr):
    """Rounds float32s into both halves of pairs."""
    if _INTERPRETED:
        pairs = _rounded(values, dtype) * 0x10001
    elif dtype == tl.float16:
        pairs = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $1, $1;", "=r,r", [values], tl.uint32, True, 1)
    else:
        pairs = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $1;", "=r,r", [values], tl.uint32, True, 1)
    return pairs


@triton.jit
def fma(a, b, c, dtype: tl.constexpr):
    """Returns a * b + c in each half."""
    if _INTERPRETED:
        low = widened(a, dtype) * widened(b, dtype) + widened(c, dtype)
        high = widened(a >> 16, dtype) * widened(b >> 16, dtype) + widened(c >> 16, dtype)
        pairs = _rounded(low, dtype) | _rounded(high, dtype) << 16
    elif dtype == tl.float16:
        pairs = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        pairs = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    return pairs


@triton.jit
def masked_into(words, mask: tl.constexpr, others):
    """Returns (words & mask) ^ others. Left to itself, the compiler takes two instructions where both are constants."""
    if _INTERPRETED:
        result = words & filled(words, mask) ^ others
    else:
        arguments = [words, filled(words, mask), others]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", arguments, tl.uint32, True, 1)
    return result


@triton.jit
def chosen_bytes(low, high, choices):
    """Returns four of two words' eight bytes, as the four lowest nibbles of `choices` number them, from 0 to 7."""
    if _INTERPRETED:
        both = low.to(tl.uint64) | high.to(tl.uint64) << 32
        result = filled(choices, 0)
        for place in tl.static_range(4):
            result |= (both >> (choices >> 4 * place & 7) * 8 & 0xFF).to(tl.uint32) << 8 * place
    else:
        arguments = [low, high, choices]
        result = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.uint32, True, 1)
    return result


@triton.jit
def widened(pairs, dtype: tl.constexpr):
    """Returns each pair's low half as a float32."""
    if dtype == tl.float16:
        values = pairs.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        values = (pairs << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _rounded(values, dtype: tl.constexpr):
    """Returns the bits of the nearest 16-bit floats. The interpreter has no bfloat16, so that is rounded by hand."""
    if dtype == tl.float16:
        bits = values.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
    else:
        bits = values.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return bits
