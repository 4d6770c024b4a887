"""Mends Triton 3.6's interpreter, which makes a loop's bounds of arrays in a way that numpy 2.4 no longer allows."""

from functools import cache
from typing import Any


@cache
def mend_interpreter() -> None:
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
