"""Hyper-connections, as calls of the native kernels."""

import torch

from engine.kernels.cpu import _native
from engine.kernels.cpu.device import CpuDevice
from engine.kernels.hyper_connection import HyperConnection


class CpuStreamMixer:
    def __init__(self, device: CpuDevice, connection: HyperConnection) -> None:
        self._device, self._connection = device, connection  # the native object points into it
        shape = connection.streams, connection.size, len(connection.base), connection.iterations
        floats = connection.matrix.data_ptr(), connection.scales.data_ptr(), connection.base.data_ptr()
        self._native = _native.HyperConnection(*shape, connection.eps, connection.norm_eps, *floats)

    def collapse(self, streams: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, own = len(streams), self._connection
        out, weights = self._device.empty(rows, own.size), self._device.empty(rows, len(own.base))
        self._device.collapse_streams(self._native, streams.data_ptr(), rows, weights.data_ptr(), out.data_ptr())
        return out, weights

    def expand(self, streams: torch.Tensor, weights: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        out = self._device.empty(*streams.shape)
        inputs = streams.data_ptr(), len(streams), weights.data_ptr(), x.data_ptr()
        self._device.expand_streams(self._native, *inputs, out.data_ptr())
        return out
