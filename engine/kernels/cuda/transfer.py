"""Copies between the host and the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.kernels.cuda.card import Card

Integers = NDArray[np.int64]


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to the device without waiting. torch reuses the pinned buffer only once the copy has run."""
    return values if values.device.type == device.type else values.pin_memory().to(device, non_blocking=True)


def integers(count: int, device: torch.device) -> torch.Tensor:
    """Returns a buffer of int64 zeros that can be overwritten in any mode of torch."""
    with torch.inference_mode(False):  # or it could be refreshed only in that mode
        return torch.zeros(count, dtype=torch.int64, device=device)


def overwrite(values: Integers, target: torch.Tensor) -> None:
    """Copies values to the start of a buffer on the device, without waiting.

    They go through pinned memory, since a copy from any other may wait for the step that is running.
    """
    source = torch.from_numpy(values)
    target[: len(values)].copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def mark(card: Card, timed: bool = False) -> torch.cuda.Event | None:
    """Returns an event for the moment at which all that has been launched has run. The interpreter needs none."""
    if card.interpreted:
        return None
    event = torch.cuda.Event(enable_timing=timed)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(card.device))
    return event


class Download:
    """Tensors on their way to the host, in one transfer. Their elements have four bytes."""

    def __init__(self, tensors: list[torch.Tensor], card: Card) -> None:
        self._forms = [(tensor.dtype, tensor.shape) for tensor in tensors]
        pieces = [tensor.reshape(-1).view(torch.int32) for tensor in tensors]
        words = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        self._words = words.to("cpu", non_blocking=True)  # for which torch takes pinned memory
        self._arrival = mark(card)

    def read(self) -> list[Any]:
        """Returns each tensor as nested lists. It waits for the transfer, and not for what was launched after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        pieces = self._words.split_with_sizes([shape.numel() for _, shape in self._forms])
        forms = zip(pieces, self._forms, strict=True)
        return [piece.view(dtype).view(shape).tolist() for piece, (dtype, shape) in forms]


class _Parcel:
    """The tensors that go in one transfer."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []  # until they are sent
        self.download: Download | None = None
        self.values: list[Any] | None = None


class Readback:
    """Gathers the tensors that are wanted on the host, so that one transfer brings all of them."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._unsent = _Parcel()

    def add(self, tensors: list[torch.Tensor]) -> Callable[[], list[Any]]:
        """Returns a function that gives the tensors' values, and sends them first if that has not happened yet."""
        parcel = self._unsent
        own = slice(len(parcel.tensors), len(parcel.tensors) + len(tensors))
        parcel.tensors += tensors

        def later() -> list[Any]:
            if parcel is self._unsent:
                self.send()
            if parcel.values is None:
                assert parcel.download
                parcel.values = parcel.download.read()
            return parcel.values[own]

        return later

    def send(self) -> None:
        """Starts the transfer of all that has been added since the last."""
        parcel = self._unsent
        if parcel.tensors:
            self._unsent = _Parcel()
            parcel.download = Download(parcel.tensors, self._card)
            parcel.tensors = []
