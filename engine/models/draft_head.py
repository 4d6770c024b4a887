"""Computes an MTP head: one more block, which reads a token and the model's hidden row before it.

`TunedHead` is a tuned model's. DeepSeek V4 has one of its own, and both keep those rows in a `PreviousRows`.
"""

from functools import cache
from typing import NamedTuple

import torch

from cache.layout import LayerKind, LayerPlace, RecurrentKind, RollingKind
from cache.views import RecurrentState, RollingState
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import Linear, Norm
from engine.kernels.reference.recurrent import read_floats, roll, write_floats
from engine.models.layers.kind import Loader
from engine.models.rope_spec import Rope
from engine.models.spec import DraftHead
from engine.models.weights import Weights

_FLOAT_BYTES = 4


class RopeTable(NamedTuple):
    """What a back end makes a RoPE's rotation of."""

    frequencies: torch.Tensor  # radians per position, for each pair of dimensions
    scale: float  # of the cosines and sines


class PreviousRows:
    """The model's last few hidden rows, kept in the pool because each of the head's entries needs the row before it.

    Being in the pool, they follow prefix hits, forks and refused drafts as any layer's state does. In a recurrent group
    they form a ring, with position `p` in its row `p % (rollback + 1)`. Otherwise they are a rolling window.
    """

    def __init__(self, kind: LayerKind, place: LayerPlace, row_floats: int) -> None:
        assert isinstance(kind, RecurrentKind | RollingKind)
        self._kind = kind
        self._place = place
        self._row_floats = row_floats
        self._ring_rows = kind.rollback + 1

    def before(self, batch: Batch) -> torch.Tensor:
        """The row before each span, which starts where its step does. Zeros stand before position 0."""
        return torch.stack([self._before(batch, span) for span in batch.spans])

    def advance(self, batch: Batch, hidden: torch.Tensor) -> torch.Tensor:
        """Keeps the batch's rows, and returns for each the one before it."""
        shifted = hidden.roll(1, 0)
        for span, row in zip(batch.spans, batch.first_rows, strict=False):
            shifted[row] = self._before(batch, span)
            if isinstance(self._kind, RecurrentKind):
                self._write_to_ring(batch, span, hidden[row : row + len(span.tokens)])
        if isinstance(self._kind, RollingKind):
            roll(hidden, self._kind, self._place, batch)
        return shifted

    def _before(self, batch: Batch, span: Span) -> torch.Tensor:
        if span.start == 0:
            return batch.storage.blocks[0].new_zeros(self._row_floats, dtype=torch.float32)
        table = span.tables[self._place.group]
        if isinstance(table, RollingState):
            row = table.width - 1 - (table.tokens - span.start)
            return read_floats(batch.storage, (table.block,), self._offset(row), self._row_floats)
        assert isinstance(table, RecurrentState)
        return read_floats(batch.storage, table.kept[0].blocks, self._offset(span.start - 1), self._row_floats)

    def _write_to_ring(self, batch: Batch, span: Span, rows: torch.Tensor) -> None:
        """Writes a span's last rows to its own ring, and to each snapshot the one row that a hit there will need."""

        def write(blocks: tuple[int, ...], since: int, until: int) -> None:
            if since < until:
                write_floats(batch.storage, blocks, self._offset(since), rows[since - span.start : until - span.start])

        table = span.tables[self._place.group]
        assert isinstance(table, RecurrentState)
        own, *snapshots = table.kept
        end = span.start + len(rows)
        first = max(span.start, end - self._ring_rows)
        wrap = min(end, first - first % self._ring_rows + self._ring_rows)
        write(own.blocks, first, wrap)
        write(own.blocks, wrap, end)
        for snapshot in snapshots:
            write(snapshot.blocks, snapshot.position - 1, snapshot.position)

    def _offset(self, row: int) -> int:
        return self._place.offset + _FLOAT_BYTES * self._row_floats * (row % self._ring_rows)


class TunedHead:
    """The `MtpHead` of a tuned model, whose embeddings, output matrix and RoPE it shares."""

    def __init__(
        self, head: DraftHead, weights: Weights, embeddings: Linear, output: Linear, rope: Rope, rope_table: RopeTable
    ) -> None:
        self.rope = rope
        self._rope_table = rope_table
        self._backend = weights.backend
        self._embeddings = embeddings
        self._leading_outputs = cache(output.leading)
        own_module, block_module = head.modules(weights.spec.hidden_size)
        own = weights.draft_head_module(*own_module)
        self._input = own.matrix("head_input")
        self._embedding_norm = _required_norm(own, "head_embedding_norm")
        self._hidden_norm = _required_norm(own, "head_hidden_norm")
        self._norm = _required_norm(own, "head_norm")
        block = weights.draft_head_module(*block_module)
        self._sublayers = [
            (_required_norm(block, f"{name}_norm"), kind.load(block)) for name, kind in head.kinds.items()
        ]
        kind, place = next(weights.places)
        self.previous_rows = PreviousRows(kind, place, weights.spec.hidden_size)
        self._replayed = self._backend.replayed(self._run_block)

    def fill(self, batch: Batch, hidden: torch.Tensor, rotation: torch.Tensor) -> None:
        """Stores the keys and values of a batch, of which the model's last hidden rows are given, after their norm."""
        norm, attention = self._sublayers[0]
        assert attention.store
        joined = self._join(batch, self.previous_rows.advance(batch, hidden))
        attention.store(joined, norm, batch, {self.rope: rotation})

    def forward(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        joined = self._join(batch, before)
        rotation = self._backend.rotation(batch.positions, self._rope_table.frequencies, self._rope_table.scale)
        return self._backend.norm(self._replayed(batch, [joined, rotation]), self._norm)

    def logits(self, hidden: torch.Tensor, tokens: int) -> torch.Tensor:
        return self._leading_outputs(tokens)(hidden)

    def _join(self, batch: Batch, before: torch.Tensor) -> torch.Tensor:
        """The block's input: each token's embedding and the row before it, normed and projected together."""
        embedded = self._backend.norm(self._embeddings.embed(batch.tokens), self._embedding_norm)
        return self._input(torch.cat([embedded, self._backend.norm(before, self._hidden_norm)], dim=1))

    def _run_block(self, batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        x, rotation = inputs
        for norm, loaded in self._sublayers:
            loaded.output(loaded.inner(x, norm, batch, {self.rope: rotation}), add_to=x)
        return x


def _required_norm(loader: Loader, key: str) -> Norm:
    norm = loader.norm(key)
    assert norm is not None
    return norm
