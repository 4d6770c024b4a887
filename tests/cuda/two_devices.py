"""Under the interpreter all tensors lie on the host, so one that was left there would go unnoticed until a real GPU.

This marks the memory that was asked for on the device, and refuses what CUDA would: an operation that mixes the two.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def on_device(tensor):
    with torch._C.DisableTorchFunction():  # those within vmap have no storage
        return (
            torch._C._has_storage(tensor)
            and not torch._C._functorch.is_batchedtensor(tensor)
            and getattr(tensor.untyped_storage(), "on_device", False)
        )


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class TwoDevices(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if function == torch.Tensor.device.__get__ and on_device(args[0]):
            return DEVICE
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu", "type_as"):
            return self._moved(name, *args, **kwargs)
        inputs, asked = tensors_in((args, kwargs)), kwargs.get("device")
        there = any(map(on_device, inputs))
        left = [each for each in inputs if each.dim() and not on_device(each)]
        if name in ("__getitem__", "__setitem__") and on_device(args[0]):
            by_list = name == "__setitem__" and any(
                isinstance(each, list | torch.Tensor) for each in (args[1], *tree_leaves(args[1]))
            )
            left = [
                each for each in left if by_list and each is args[2]
            ]  # indices may lie anywhere, and a slice copies
        assert name in _MAY_MIX or not (there and left), f"{name} got tensors on the device and on the host"
        assert not (there and name == "numpy"), "numpy cannot see the device"
        if asked is not None and torch.device(asked).type == "cuda":
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if name not in _MAY_MIX and (there if asked is None else torch.device(asked).type == "cuda"):
            for tensor in tensors_in(result):
                tensor.untyped_storage().on_device = True
        return result

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            wanted, dtype = on_device(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            wanted = name != "cpu" and (on_device(tensor) if device is None else device.type == "cuda")
        result = tensor.to(dtype or tensor.dtype, copy=copy or wanted != on_device(tensor))
        if wanted:
            result.untyped_storage().on_device = True
        return result


def pretend(monkeypatch):
    """The engine's card is then on `DEVICE`, in every thread that enters `TwoDevices`, as the tower's does."""
    from triton.runtime.interpreter import InterpretedFunction

    from engine.images.sliced import SlicedCall
    from engine.kernels.cuda.card import Card

    launch, run = InterpretedFunction.run, SlicedCall._run

    def checked_launch(kernel, *args, **kwargs):
        assert all(map(on_device, tensors_in((args, kwargs)))), f"{kernel.fn.__name__} got a tensor on the host"
        with torch._C.DisableTorchFunction():
            return launch(kernel, *args, **kwargs)

    def run_tower(*arguments):
        with TwoDevices():
            run(*arguments)

    monkeypatch.setattr(InterpretedFunction, "run", checked_launch)
    monkeypatch.setattr(SlicedCall, "_run", run_tower)
    monkeypatch.setattr(Card, "interpreted", True)
    monkeypatch.setattr("engine.startup.building.find_card", lambda may_interpret: Card(DEVICE, "a stand-in", 2))
