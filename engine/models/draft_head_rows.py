"""The model's last few hidden rows, which its MTP head keeps in the pool: an entry needs the row before its own.

Being in the pool, they follow prefix hits, forks and refused drafts as any layer's state does.
"""

import torch

from cache.layout import LayerKind, LayerPlace, RecurrentKind, RollingKind
from cache.views import RecurrentState, RollingState
from engine.kernels.batch import Batch, Span
from engine.kernels.reference.recurrent import read_floats, write_floats
from engine.kernels.reference.rolling import roll


class HiddenRows:
    """In a recurrent group they form a ring, with position `p` in slot `p % (rollback + 1)`."""

    def __init__(self, kind: LayerKind, place: LayerPlace, floats: int) -> None:
        assert isinstance(kind, RecurrentKind | RollingKind)
        self._kind, self._place, self._floats, self._slots = kind, place, floats, kind.rollback + 1

    def before(self, batch: Batch) -> torch.Tensor:
        """The row before each span, which starts where its step does. Zeros stand before position 0."""
        return torch.stack([self._before(batch, span) for span in batch.spans])

    def advance(self, batch: Batch, hidden: torch.Tensor) -> torch.Tensor:
        """Keeps the batch's rows, and returns for each the one before it."""
        shifted = hidden.roll(1, 0)
        for span, row in zip(batch.spans, batch.first_rows, strict=False):
            shifted[row] = self._before(batch, span)
            if isinstance(self._kind, RecurrentKind):
                self._keep(batch, span, hidden[row : row + len(span.tokens)])
        if isinstance(self._kind, RollingKind):
            roll(hidden, self._kind, self._place, batch)
        return shifted

    def _before(self, batch: Batch, span: Span) -> torch.Tensor:
        if not span.start:
            return batch.storage.blocks[0].new_zeros(self._floats, dtype=torch.float32)
        table, blocks = span.tables[self._place.group], tuple[int, ...]()
        if isinstance(table, RollingState):
            blocks, slot = (table.block,), table.width - 1 - (table.tokens - span.start)
        else:
            assert isinstance(table, RecurrentState)
            blocks, slot = table.kept[0].blocks, span.start - 1
        return read_floats(batch.storage, blocks, self._offset(slot), self._floats)

    def _keep(self, batch: Batch, span: Span, rows: torch.Tensor) -> None:
        table, start, end = span.tables[self._place.group], span.start, span.start + len(rows)
        assert isinstance(table, RecurrentState)
        own, *snapshots = table.kept
        first = max(start, end - self._slots)
        wrap = min(end, first - first % self._slots + self._slots)
        runs = [(own.blocks, first, wrap), (own.blocks, wrap, end)]
        for blocks, since, until in runs + [(blocks, position - 1, position) for position, blocks in snapshots]:
            if since < until:
                write_floats(batch.storage, blocks, self._offset(since), rows[since - start : until - start])

    def _offset(self, slot: int) -> int:
        return self._place.offset + 4 * self._floats * (slot % self._slots)
