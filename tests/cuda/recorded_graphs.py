"""A stand-in for CUDA graphs under the interpreter, which fails where the real ones would.

A capture runs nothing and a replay runs no Python of the layers: it repeats the launches and torch's operations with
the arguments that they had. Memory that was allocated in a capture holds NaN until it is written, and again once the
replay is over, as if other graphs had used the pool. Any other tensor must still be where it was.
"""

import weakref
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine.kernels.cuda.capture import GraphCapture

_NEED_THE_HOST = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh", "masked_select"}
_LOOK_UPS = {"index", "index_select", "gather"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}


class Address:
    """Where a tensor lay at the capture. Like a graph, it does not keep that memory alive."""

    def __init__(self, tensor):
        self._storage = weakref.ref(tensor.untyped_storage())
        self._start = tensor.untyped_storage().data_ptr()
        self._dtype = tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = self._storage()
        assert storage is not None and storage.data_ptr() == self._start, "a graph uses memory that has been freed"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


def addresses(values):
    with torch._C.DisableTorchFunction():
        return tree_map_only(torch.Tensor, Address, values)


def tensors_at(values):
    with torch._C.DisableTorchFunction():
        return tree_map_only(Address, Address.tensor, values)


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def spoil(tensors):
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


class Piece(TorchDispatchMode):
    """One graph. While it is entered, it notes torch's operations."""

    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.nodes = []

    def note_launch(self, kernel, grid):
        def launch(arguments):
            args, kwargs = tensors_at(arguments)
            kernel.run(*args, grid=grid, warmup=False, **kwargs)

        return lambda *args, **kwargs: self.nodes.append(partial(launch, addresses((args, kwargs))))

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        name, kwargs = operation._schema.name.removeprefix("aten::"), kwargs or {}
        assert name not in _NEED_THE_HOST, f"{name} needs the host, which a capture does not allow"
        with torch._C.DisableTorchFunction():
            if operation._schema.is_mutable:
                self.nodes.append(partial(self._compute, operation, addresses((args, kwargs)), []))
                return kwargs.get("out", args[0])
            # It is run only for its shape, on whatever the memory holds, which may be no valid index.
            rest = tree_map_only(torch.Tensor, torch.zeros_like, args[1:]) if name in _LOOK_UPS else args[1:]
            result = operation(*args[:1], *rest, **kwargs)
            given = [each.untyped_storage() for each in tensors_in((args, kwargs))]
            made = [each for each in tensors_in(result) if all(each.untyped_storage() is not own for own in given)]
            self.pool += made
            if name in _ALLOCATIONS:
                self.nodes.append(partial(spoil, made))
            elif made:
                self.nodes.append(partial(self._compute, operation, addresses((args, kwargs)), made))
        return result

    def _compute(self, operation, arguments, into):
        args, kwargs = tensors_at(arguments)
        with torch._C.DisableTorchFunction():
            for target, found in zip(into, tensors_in(operation(*args, **kwargs)), strict=False):
                target.copy_(found)

    def replay(self):
        for node in self.nodes:
            node()


class RecordedGraphs(GraphCapture):
    """`GraphCapture` with all that touches CUDA replaced."""

    def __init__(self):
        self._graph = self._actions = None
        self._recording = ExitStack()
        self._pool = []
        self.pieces = []

    def __call__(self, launch):
        pool = self._pool = []
        replay = super().__call__(launch)
        return lambda: (replay(), spoil(pool))

    def _begin_piece(self):
        from triton.runtime.jit import KernelInterface

        piece = self._graph = Piece(self._pool)
        self._recording.enter_context(
            patch.object(KernelInterface, "__getitem__", lambda *both: piece.note_launch(*both))
        )
        self._recording.enter_context(piece)

    def _end_piece(self):
        self._recording.close()
        piece, self._graph = self._graph, None
        self.pieces.append(piece)
        return piece.replay

    def _release_cached(self):
        pass

    def _on_own_stream(self):
        return nullcontext()
