"""Compressed attention, as calls of the native kernels."""

import torch

from engine.kernels.batch import Batch
from engine.kernels.compressed import TILE_SCORES, CompressedLayer, IndexQueries, Unpooled
from engine.kernels.cpu import _native
from engine.kernels.cpu.device import DTYPES, CpuDevice, address


class CpuCompressed:
    def __init__(self, device: CpuDevice, workspace: torch.Tensor, layer: CompressedLayer) -> None:
        self._device, self._workspace, self._owned = device, workspace, layer  # the native object points into it
        shape = layer.heads, layer.head_size, DTYPES[layer.dtype], layer.window or 0, layer.first, layer.rotary // 2
        self._native = _native.Compressed(*shape, layer.sinks.data_ptr(), layer.eps)
        places = [layer.place] * 3  # a window alone reads only the first
        if pooling := layer.pooling:
            rows = pooling.rows.rate, pooling.groups, pooling.tail.width, pooling.rows.block_rows
            poolers = [(each.size, each.bias.data_ptr(), each.norm.data_ptr()) for each in pooling.poolers]
            self._native.pool(*rows, pooling.index_heads, pooling.chosen, TILE_SCORES, poolers)
            places[1:] = pooling.rows_place, pooling.tail_place
        self._places = [(place.group, place.offset) for place in places]

    def store(self, keys: torch.Tensor, rotation: torch.Tensor, unpooled: Unpooled | None, batch: Batch) -> None:
        self._bind(batch)
        inputs = keys, rotation, *(unpooled or (None, None))
        self._device.store_compressed(self._native, self._places, list(map(address, inputs)))

    def attend(
        self, queries: torch.Tensor, rotation: torch.Tensor, index: IndexQueries | None, batch: Batch
    ) -> torch.Tensor:
        self._device.launches["fused"] += 1
        self._bind(batch)
        inputs, out = (queries, rotation, *(index or (None, None))), self._device.empty(*queries.shape)
        buffers = out.data_ptr(), self._workspace.data_ptr(), self._workspace.numel()
        self._device.compressed_attention(self._native, self._places, list(map(address, inputs)), *buffers)
        return out

    def _bind(self, batch: Batch) -> None:
        for group, _ in self._places:
            self._device.bind(batch, group)
