"""Notices the operations for which torch would launch a kernel on a GPU."""

import mmap

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_WITHOUT_KERNEL = {"_unsafe_view", "lift_fresh", "resize_", "set_", "scalar_tensor"}
_LARGE_BYTES = 1 << 18


class TorchLaunches(TorchDispatchMode):
    """Reports each operation that writes a tensor as one launch, though on a GPU a sort takes several.

    New tensors hold zeros, which stand for the results of the kernels that are not executed.
    """

    def __init__(self, report):
        super().__init__()
        self._report = report

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            result = operation.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = operation(*args, **kwargs)
        name = operation.overloadpacket.__name__
        if name in _ALLOCATIONS:
            return _zeros_like(result)
        if not operation.is_view and name not in _WITHOUT_KERNEL and _has_elements(result):
            self._report(f"torch.{name}")
        return result


def _zeros_like(tensor):
    """A large one gets new pages, which cost nothing until they are written."""
    size = tensor.untyped_storage().nbytes()
    if size < _LARGE_BYTES:
        return tensor.zero_()
    pages = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    return tensor.set_(pages.untyped_storage(), 0, tensor.shape, tensor.stride())


def _has_elements(result):
    return any(isinstance(each, torch.Tensor) and each.numel() for each in tree_leaves(result))
