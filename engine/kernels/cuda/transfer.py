"""Copies between the host and the device."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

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

    The driver has read pageable memory by the time that this returns, and the stream orders the write.
    """
    target[: len(values)].copy_(torch.from_numpy(values), non_blocking=True)


def download(tensors: list[torch.Tensor]) -> list[Any]:
    """Returns each tensor as nested lists, in one transfer that waits for the device. Elements have four bytes."""
    words = torch.cat([tensor.reshape(-1).view(torch.int32) for tensor in tensors]).cpu()
    pieces = torch.split(words, [tensor.numel() for tensor in tensors])
    return [piece.view(like.dtype).view(like.shape).tolist() for piece, like in zip(pieces, tensors, strict=True)]


class Readback:
    """Tensors that are wanted on the host. The first that is asked for brings all of them, in one transfer."""

    def __init__(self) -> None:
        self._wanted: list[tuple[list[torch.Tensor], list[Any]]] = []

    def add(self, tensors: list[torch.Tensor]) -> Callable[[], list[Any]]:
        """Returns a function that gives the tensors' values, and downloads them if that has not happened yet."""

        def later() -> list[Any]:
            if not values:
                wanted = self._wanted
                self._wanted = []
                found = iter(download([tensor for some, _ in wanted for tensor in some]))
                for some, into in wanted:
                    into += islice(found, len(some))
            return values

        values: list[Any] = []
        self._wanted.append((tensors, values))
        return later
