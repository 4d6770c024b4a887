"""A `tl.dot` for Triton's interpreter that sums each element in one order, wherever it lies, as tensor cores do.

The interpreter's own calls BLAS, whose order of sums depends on a row's place in the tile and on the tile's height.
"""

from unittest.mock import patch

import numpy as np


def ordered_dot():
    """Returns a context in which the interpreter uses that dot. A GPU is not affected."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(_builder, left, right, sums, *_options):
        # Without `optimize`, einsum adds the terms of contiguous operands from the first to the last.
        operands = (np.ascontiguousarray(each.data, sums.data.dtype) for each in (left, right))
        return TensorHandle(np.einsum("...ik,...kj->...ij", *operands) + sums.data, sums.dtype.scalar)

    return patch.object(InterpreterBuilder, "create_dot", create_dot)
