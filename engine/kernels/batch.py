"""One flat, unpadded batch of windows, as the kernels see it."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from cache.storage import SlabStorage
from cache.views import BlockList, RecurrentState, RollingState, TableView

_KEPT = 4  # a state of its own, and a snapshot at each mark and at the last boundary


class Span(NamedTuple):
    """One sequence's tokens in the batch."""

    tokens: list[int]
    start: int  # the position of the first
    tables: list[TableView]


@dataclass(frozen=True, slots=True)
class Pages:
    """A compact page table. Span `i` finds its position `p` in `blocks[spans[i, 3] + p // BLOCK_TOKENS]`."""

    spans: torch.Tensor  # int32 [spans, 4]: first row, width, start, origin
    blocks: torch.Tensor  # int32


class Batch:
    def __init__(self, spans: list[Span], storage: SlabStorage) -> None:
        self.spans = spans
        self.storage = storage
        self.first_rows = list(accumulate((len(span.tokens) for span in spans), initial=0))
        self.tokens = _int32([token for span in spans for token in span.tokens])
        self.positions = _int32([p for span in spans for p in range(span.start, span.start + len(span.tokens))])
        self._pages: dict[int, Pages] = {}
        self._rolls: dict[int, torch.Tensor] = {}

    def tails(self, rows: list[int]) -> tuple["Batch", list[int]]:
        """Each span from the first of these rows on, if it has any. Also returns the rows that this leaves."""
        spans, kept = [], list[int]()
        for span, first, end in zip(self.spans, self.first_rows, self.first_rows[1:], strict=False):
            if (row := min((row for row in rows if first <= row < end), default=None)) is not None:
                spans.append(Span(span.tokens[row - first :], span.start + row - first, span.tables))
                kept += range(row, end)
        return Batch(spans, self.storage), kept

    def pages(self, group: int) -> Pages:
        if group not in self._pages:
            spans: list[int] = []
            blocks: list[int] = []
            for span, row in zip(self.spans, self.first_rows, strict=False):
                table = span.tables[group]
                assert isinstance(table, BlockList)
                spans += (row, len(span.tokens), span.start, len(blocks) - table.first)
                blocks += table.blocks
            self._pages[group] = Pages(_int32(spans).view(-1, 4), _int32(blocks))
        return self._pages[group]

    def rolls(self, group: int) -> torch.Tensor:
        """int32 [spans, 8]: first row, width, start, block, tokens, base, a snapshot's block (or -1) and position."""
        if group not in self._rolls:
            rolls: list[int] = []
            for span, row in zip(self.spans, self.first_rows, strict=False):
                table = span.tables[group]
                assert isinstance(table, RollingState)
                rolls += (row, len(span.tokens), span.start, table.block, *table.held_at(span.start))
                rolls += table.snapshot or (-1, 0)
            self._rolls[group] = _int32(rolls).view(-1, 8)
        return self._rolls[group]

    def states(self, group: int) -> Pages:
        """A span is its first row, width, start and base, and then a position and an origin for each state to keep.

        The first is its own. The others have the position 0 where there are too few.
        """
        if group not in self._pages:
            spans: list[int] = []
            blocks: list[int] = []
            for span, row in zip(self.spans, self.first_rows, strict=False):
                table = span.tables[group]
                assert isinstance(table, RecurrentState)
                spans += (row, len(span.tokens), span.start, table.base_at(span.start))
                for kept in table.kept:
                    spans += (kept.position, len(blocks))
                    blocks += kept.blocks
                spans += (0, 0) * (_KEPT - len(table.kept))
            self._pages[group] = Pages(_int32(spans).view(len(self.spans), 4 + 2 * _KEPT), _int32(blocks))
        return self._pages[group]


def _int32(values: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int32))  # several times as fast as torch.tensor
