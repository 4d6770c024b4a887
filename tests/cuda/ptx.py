"""Evaluates the inline PTX of `pairs.py` as the PTX ISA defines it, so that the interpreter can run it too."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from engine.kernels.cuda.matrices import pairs

_MANTISSA_BITS = {"f16x2": 10, "bf16x2": 7}


@contextmanager
def evaluated_ptx():
    """Within this, the interpreter takes the branches that a GPU takes."""
    with patch.object(pairs, "_INTERPRETED", tl.constexpr(False)), patch.object(tl, "inline_asm_elementwise", _inline):
        yield


def _inline(line, constraints, arguments, dtype, is_pure, pack):
    """Each element must be a register of its own. Then no layout can decide which of them meet in an instruction."""
    assert pack == 1
    assert constraints == "=r" + ",r" * len(arguments)
    assert all(each.primitive_bitwidth == 32 for each in [dtype, *(argument.dtype for argument in arguments)])
    result = evaluate(line, [argument.handle.data.view(np.uint32) for argument in arguments])
    return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)))


def evaluate(line, registers):
    """Returns `$0` after one instruction, given arrays of uint32 for `$1` and those after it."""
    opcode, target, *sources = line.removesuffix(";").replace(",", "").split()
    assert target == "$0"
    operands = [registers[int(each[1:]) - 1] if each.startswith("$") else int(each, 0) for each in sources]
    match opcode.split("."):
        case ["lop3", "b32"]:
            return _lop3(*operands)
        case ["prmt", "b32"]:
            return _prmt(*operands)
        case ["cvt", "rn", kind, "f32"]:
            upper, lower = (_nearest(each.view(np.float32).astype(np.float64), kind) for each in operands)
            return upper << 16 | lower
        case ["fma", "rn", kind]:
            return _fma(*(each >> 16 for each in operands), kind) << 16 | _fma(*operands, kind)
    raise NotImplementedError(line)


def _lop3(a, b, c, table):
    """Each bit of the result is the table's bit whose number has the binary digits a, b and c."""
    result = np.zeros_like(a)
    for index in range(8):
        if table >> index & 1:
            result |= (a if index & 4 else ~a) & (b if index & 2 else ~b) & (c if index & 1 else ~c)
    return result


def _prmt(a, b, selectors):
    """A selector's low three bits choose a byte, and its fourth fills the byte with that one's sign."""
    result = np.zeros_like(a)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = np.where(selector & 4, b, a) >> 8 * (selector & 3) & 0xFF
        result |= np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _fma(a, b, c, kind):
    """Rounds once, and keeps subnormals. A float64 holds the sum exactly unless its terms are 2**30 or more apart."""
    return _nearest(_widened(a, kind) * _widened(b, kind) + _widened(c, kind), kind)


def _widened(words, kind):
    """Returns the float64 for each word's lower half."""
    halves = words.astype(np.uint16).view(np.float16) if kind == "f16x2" else (words << 16).view(np.float32)
    return halves.astype(np.float64)


def _nearest(values, kind):
    """Returns the bits of the nearest 16-bit floats, or of the even ones where two are as near."""
    lowest_exponent = -14 if kind == "f16x2" else -126
    step = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, lowest_exponent) - _MANTISSA_BITS[kind])
    rounded = np.rint(values / step) * step
    if kind == "f16x2":
        return rounded.astype(np.float16).view(np.uint16).astype(np.uint32)
    return rounded.astype(np.float32).view(np.uint32) >> 16
