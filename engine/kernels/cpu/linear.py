"""A matrix packed for the native CPU kernels."""

import torch

from cache.storage import allocate
from engine.kernels.cpu import _native
from engine.kernels.cpu.device import DTYPES, CpuDevice, address, norm_at
from engine.kernels.interface import Activation, Norm

_GATES = {None: 0, "silu": 1, "gelu_tanh": 2}
_ARENA_BYTES = 256 << 20


class WeightArena:
    """Lays matrices end to end, so that huge pages cover them all and none is left half empty."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        size = -(-size // 64) * 64
        if size > len(self._rest):
            self._rest = allocate(max(size, _ARENA_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size:]
        self.used_bytes += size
        return taken


class CpuLinear:
    def __init__(
        self,
        device: CpuDevice,
        arena: WeightArena,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        gate: Activation | None,
        bits: int | None,
    ) -> None:
        weight = weight.contiguous()
        self._device = device
        self._inputs, self._outputs = weight.shape[1], weight.shape[0] // (2 if gate else 1)
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._matrix = _native.Matrix(
            address(self._bias), DTYPES[weight.dtype], _GATES[gate], self._inputs, self._outputs, bits or 0
        )
        self._packed = arena.take(device.packed_bytes(self._matrix))
        device.pack(self._matrix, weight.data_ptr(), self._packed.data_ptr())

    def __call__(self, x: torch.Tensor, norm: Norm | None = None, add_to: torch.Tensor | None = None) -> torch.Tensor:
        rows = x.shape[0]
        out = self._device.empty(rows, self._outputs) if add_to is None else add_to
        self._device.linear(self._matrix, x.data_ptr(), rows, norm_at(norm), out.data_ptr(), add_to is not None)
        return out

    def embed(self, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        out = self._device.empty(len(tokens), self._inputs)
        self._device.embed(self._matrix, tokens.data_ptr(), len(tokens), scale, out.data_ptr())
        return out
