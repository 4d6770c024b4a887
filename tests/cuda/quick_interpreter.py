"""Spares Triton's interpreter two kinds of work that change no result, and that take much of its time.

It patches the language again whenever a kernel calls a function, though the launch has done so already. And it repeats
each sum and product of integers in 64 bits, for an assertion that it makes only when debugging.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch


@contextmanager
def quick_calls():
    """Within this, only a function's first call goes the interpreter's own way, and no integer is computed twice."""
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    own_call = InterpretedFunction.__call__
    called = set()

    def call(function, *arguments, **keywords):
        if function.fn in called:
            return function.rewrite()(*arguments, **keywords)
        called.add(function.fn)
        return own_call(function, *arguments, **keywords)

    options = replace(interpreter_builder.options, sanitize_overflow=interpreter_builder.options.debug)
    with patch.object(InterpretedFunction, "__call__", call), patch.object(interpreter_builder, "options", options):
        yield
