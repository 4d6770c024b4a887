"""Spares Triton's interpreter from patching the language again whenever a kernel calls a function.

A launch has patched it already, and doing so takes longer than most functions do.
"""

from unittest.mock import patch


def quick_calls():
    """Returns a context in which only a function's first call goes the interpreter's own way."""
    from triton.runtime.interpreter import InterpretedFunction

    own_call = InterpretedFunction.__call__
    called = set()

    def call(function, *arguments, **keywords):
        if function.fn in called:
            return function.rewrite()(*arguments, **keywords)
        called.add(function.fn)
        return own_call(function, *arguments, **keywords)

    return patch.object(InterpretedFunction, "__call__", call)
