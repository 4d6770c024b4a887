"""The adapters of one matrix, packed as low_rank.h describes."""

import torch
from torch.nn.functional import pad

from engine.kernels.cpu import _native
from engine.kernels.cpu.device import DTYPES, CpuDevice, norm_at
from engine.kernels.cpu.linear import WeightArena
from engine.kernels.interface import Factors, Norm

_RANKS, _RUN, _COLUMNS = 4, 16, 64


class CpuLowRank:
    def __init__(
        self,
        device: CpuDevice,
        arena: WeightArena,
        adapters: list[list[Factors]],
        inputs: int,
        outputs: int,
        dtype: torch.dtype,
    ) -> None:
        self._device, self._arena, self._dtype = device, arena, dtype
        self._buffers: list[torch.Tensor] = []
        self._native = _native.Adapters(DTYPES[dtype], inputs, outputs)
        for own in adapters:
            downs = [self._keep(_packed_down(each.down)) for each in own]
            ups = [self._keep(_packed_up(each.up)) for each in own]
            self._native.add(
                [
                    (down, up, len(each.down) + -len(each.down) % _RANKS, each.column, len(each.up), each.scale)
                    for down, up, each in zip(downs, ups, own, strict=True)
                ]
            )

    def __call__(self, x: torch.Tensor, norm: Norm | None, out: torch.Tensor) -> None:
        self._device.add_low_rank(self._native, x.data_ptr(), norm_at(norm), out.data_ptr())

    def _keep(self, packed: torch.Tensor) -> int:
        self._buffers.append(self._arena.take(packed.numel() * self._dtype.itemsize))
        self._buffers[-1].view(self._dtype)[: packed.numel()] = packed.flatten()
        return self._buffers[-1].data_ptr()


def _packed_down(down: torch.Tensor) -> torch.Tensor:
    down = pad(down, (0, -down.shape[1] % _RUN, 0, -len(down) % _RANKS))
    return down.reshape(len(down) // _RANKS, _RANKS, -1, _RUN).transpose(1, 2)


def _packed_up(up: torch.Tensor) -> torch.Tensor:
    up = pad(up, (0, -up.shape[1] % _RANKS, 0, -len(up) % _COLUMNS))
    return up.reshape(-1, _COLUMNS, up.shape[1]).mT
