"""Copies between the host and the device."""

from typing import Any

import torch


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Does not wait for the device. torch reuses the pinned buffer only once the copy has run."""
    return values if values.device.type == device.type else values.pin_memory().to(device, non_blocking=True)


def download(tensors: list[torch.Tensor]) -> list[Any]:
    """Each tensor as nested lists, all in one transfer, which waits for the device. Elements have four bytes."""
    words = torch.cat([tensor.reshape(-1).view(torch.int32) for tensor in tensors]).cpu()
    pieces = torch.split(words, [tensor.numel() for tensor in tensors])
    return [piece.view(like.dtype).view(like.shape).tolist() for piece, like in zip(pieces, tensors, strict=True)]
