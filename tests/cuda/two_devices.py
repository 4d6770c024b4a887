"""Under the interpreter all tensors lie on the host, so one that was left there would go unnoticed until a real GPU.

This marks the memory that was asked for on a card, and refuses what CUDA would: an operation that mixes two devices,
and a launch whose tensors are not on the thread's current card.
"""

import threading
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


class _Current(threading.local):
    """As in CUDA, each thread begins with card 0."""

    card = 0


def card_of(tensor):
    """The number of the card that a tensor lies on, or None for the host."""
    with torch._C.DisableTorchFunction():  # those within vmap have no storage
        if not torch._C._has_storage(tensor) or torch._C._functorch.is_batchedtensor(tensor):
            return None
        return getattr(tensor.untyped_storage(), "card", None)


def card_named(device):
    device = torch.device(device)
    return device.index if device.type == "cuda" else None


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class TwoDevices(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if function == torch.Tensor.device.__get__ and card_of(args[0]) is not None:
            return torch.device("cuda", card_of(args[0]))
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu", "type_as"):
            return self._moved(name, *args, **kwargs)
        inputs, asked = tensors_in((args, kwargs)), kwargs.get("device")
        cards = set(map(card_of, inputs)) - {None}
        left = [each for each in inputs if each.dim() and card_of(each) is None]
        if name in ("__getitem__", "__setitem__") and card_of(args[0]) is not None:
            by_list = name == "__setitem__" and any(
                isinstance(each, list | torch.Tensor) for each in (args[1], *tree_leaves(args[1]))
            )
            # Indices may lie on the host, and a slice copies.
            left = [each for each in left if by_list and each is args[2]]
        assert name in _MAY_MIX or not (cards and left), f"{name} got tensors on the device and on the host"
        assert name in _MAY_MIX or len(cards) < 2, f"{name} got tensors on two cards"
        assert not (cards and name == "numpy"), "numpy cannot see the device"
        card = next(iter(cards), None) if asked is None else card_named(asked)
        if asked is not None and card is not None:
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if name not in _MAY_MIX and card is not None:
            for tensor in tensors_in(result):
                tensor.untyped_storage().card = card
        return result

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if name == "cpu":
            wanted, dtype = None, None
        elif args and isinstance(args[0], torch.Tensor):
            wanted, dtype = card_of(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            wanted = card_of(tensor) if device is None else card_named(device)
        result = tensor.to(dtype or tensor.dtype, copy=copy or wanted != card_of(tensor))
        if wanted is not None:
            result.untyped_storage().card = wanted
        return result


def show_cards(monkeypatch, count):
    """After `pretend`, has the engine find so many cards."""
    from engine.kernels.cuda.card import Card

    cards = [Card(torch.device("cuda", index), "a stand-in", 2) for index in range(count)]
    monkeypatch.setattr("engine.startup.building.find_cards", lambda may_interpret: cards)


def pretend(monkeypatch):
    """The engine's card is then cuda:0, in every thread that enters `TwoDevices`, as the tower's does."""
    from triton.runtime.interpreter import InterpretedFunction

    from engine.images.sliced import SlicedCall
    from engine.kernels.cuda.card import Card

    launch, run = InterpretedFunction.run, SlicedCall._run
    current = _Current()

    def set_device(device):
        current.card = device.index

    @contextmanager
    def with_device(device):
        before = current.card
        set_device(device)
        try:
            yield
        finally:
            current.card = before

    def checked_launch(kernel, *args, **kwargs):
        cards = set(map(card_of, tensors_in((args, kwargs))))
        assert None not in cards, f"{kernel.fn.__name__} got a tensor on the host"
        assert cards <= {current.card}, f"{kernel.fn.__name__} was launched on card {current.card} for {cards}"
        with torch._C.DisableTorchFunction():
            return launch(kernel, *args, **kwargs)

    def run_tower(*arguments):
        with TwoDevices():
            run(*arguments)

    monkeypatch.setattr(InterpretedFunction, "run", checked_launch)
    monkeypatch.setattr(SlicedCall, "_run", run_tower)
    monkeypatch.setattr(Card, "interpreted", True)
    monkeypatch.setattr(Card, "current", lambda card: with_device(card.device))
    monkeypatch.setattr(Card, "make_current", lambda card: set_device(card.device))
    show_cards(monkeypatch, 1)
