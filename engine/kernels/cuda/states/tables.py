"""What the kernels know of a batch's rolling windows and recurrent states, in device memory."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from engine.kernels.batch import Batch
from engine.kernels.cuda.transfer import Integers, integers, overwrite
from engine.kernels.interface import ConvLayer, RecurrentLayer

StateLayer = ConvLayer | RecurrentLayer
ROLL_FIELDS, STATE_FIELDS, KEPT = 8, 13, 4


class Tables(NamedTuple):
    """A span that pads has the width 0, and a row that pads has the span -1."""

    # For a rolling window, the fields of `Batch.rolls`, with an address or 0 for each block. For a recurrent state,
    # those of `Batch.states`, with the address of a list of addresses for each origin, and then its first in `rows`.
    spans: torch.Tensor
    rows: torch.Tensor  # the span of each. A recurrent one's begin with those that it replays.
    block_bytes: int


class StateTables:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[int, int | None], torch.Tensor] = {}  # by group and fixed rows
        self._lists: dict[int, torch.Tensor] = {}  # by group. Kernels find them through the spans, so they can grow.
        self._batch: Batch | None = None
        self._fixed_rows: int | None = None
        self._bound: dict[int, tuple[StateLayer, Tables]] = {}

    @property
    def bound_layers(self) -> list[StateLayer]:
        return [layer for layer, _ in self._bound.values()]

    def bind(self, batch: Batch, fixed_rows: int | None = None, layers: Iterable[StateLayer] = ()) -> None:
        """As `PagedAttention.bind`, but a span keeps its drafts, since each follows from the state before it."""
        if batch is not self._batch or fixed_rows != self._fixed_rows:
            self._batch, self._fixed_rows, self._bound = batch, fixed_rows, {}
        for layer in layers:
            self.of(layer)

    def of(self, layer: StateLayer) -> Tables:
        if (group := layer.place.group) not in self._bound:
            batch, rolling = self._batch, isinstance(layer, ConvLayer)
            assert batch is not None, "bind comes first"
            spans, counts = _rolls(batch, group) if rolling else self._states(batch, group)
            rows = np.repeat(np.arange(len(spans)), counts)
            replayed = 0 if isinstance(layer, ConvLayer) else layer.rollback
            fields = (self._fixed_rows or len(spans)) * spans.shape[1]
            values = np.zeros(fields + (self._fixed_rows * (1 + replayed) if self._fixed_rows else len(rows)), np.int64)
            values[: spans.size], values[fields:] = spans.ravel(), -1
            values[fields : fields + len(rows)] = rows
            if len(self._buffers.get(key := (group, self._fixed_rows), ())) != len(values):
                self._buffers[key] = integers(len(values), self._device)
            overwrite(values, buffer := self._buffers[key])
            tables = Tables(buffer[:fields].view(-1, spans.shape[1]), buffer[fields:], batch.storage.block_bytes)
            self._bound[group] = layer, tables
        return self._bound[group][1]

    def _states(self, batch: Batch, group: int) -> tuple[Integers, Integers]:
        pages = batch.states(group)
        addresses = batch.storage.addresses.numpy()[pages.blocks.numpy()]
        if len(self._lists.get(group, ())) < len(addresses):
            self._lists[group] = integers(2 * len(addresses), self._device)
        overwrite(addresses, self._lists[group])
        spans = pages.spans.numpy().astype(np.int64)
        spans[:, 5::2] = self._lists[group].data_ptr() + spans[:, 5::2] * addresses.itemsize
        counts = spans[:, 1] + spans[:, 2] - spans[:, 3]
        return np.column_stack([spans, counts.cumsum() - counts]), counts


def _rolls(batch: Batch, group: int) -> tuple[Integers, Integers]:
    spans = batch.rolls(group).numpy().astype(np.int64)
    blocks = spans[:, [3, 6]]
    spans[:, [3, 6]] = batch.storage.addresses.numpy()[blocks] * (blocks >= 0)
    return spans, spans[:, 1]
