"""What the kernels know of a batch, in device memory: its page table, its spans and its plan."""

from itertools import chain

import numpy as np
import torch

from cache.layout import BLOCK_TOKENS
from cache.storage import SlabStorage
from cache.views import BlockList
from engine.kernels.batch import Batch
from engine.kernels.cuda.attention_plan import Demand, Item, most_decode_items, plan
from engine.kernels.cuda.transfer import Integers, integers, overwrite

_SPAN_FIELDS = 4
_ADDRESS_BYTES = 8


class PageTable:
    """The addresses of one layer group's blocks, span after span, with no padding.

    Kernels find it through the spans and not through an argument, so it can grow under a captured graph.
    """

    def __init__(self, device: torch.device, group: int) -> None:
        self._group = group
        self._buffer = integers(0, device)
        self._storage: SlabStorage | None = None
        self._rows: list[tuple[list[int], Integers]] = []  # each span's blocks and their addresses

    def update(self, batch: Batch) -> tuple[list[int], list[int]]:
        """Returns the fields of each span, and the place that each token is written to.

        The fields are the first row, the width, the start, and the address that block 0's entry would have. A place
        is a block's address plus the token's index in the block, for which the address's alignment leaves room.
        """
        tables = [table for span in batch.spans if isinstance(table := span.tables[self._group], BlockList)]
        self._refresh([table.blocks for table in tables], batch.storage)
        spans: list[int] = []
        places: list[int] = []
        entry = self._buffer.data_ptr()
        for span, row, table, (_, addresses) in zip(
            batch.spans, batch.first_rows[:-1], tables, self._rows, strict=True
        ):
            end = span.start + len(span.tokens)
            spans += (row, len(span.tokens), span.start, entry - table.first * _ADDRESS_BYTES)
            entry += len(addresses) * _ADDRESS_BYTES
            for at in range(span.start - span.start % BLOCK_TOKENS, end, BLOCK_TOKENS):
                block = addresses.item(at // BLOCK_TOKENS - table.first)
                places += range(block + max(0, span.start - at), block + min(BLOCK_TOKENS, end - at))
        return spans, places

    def _refresh(self, wanted: list[list[int]], storage: SlabStorage) -> None:
        """Sends the blocks' addresses if they have changed, which in decoding is once in many steps."""
        known = self._rows if storage is self._storage else []
        if wanted == [blocks for blocks, _ in known]:
            self._rows = known
            return
        addresses = storage.addresses.numpy()
        rows = [
            known[i] if i < len(known) and known[i][0] == blocks else (blocks, addresses[blocks])
            for i, blocks in enumerate(wanted)
        ]
        self._rows = []  # until the device has them, which takes memory that it may lack
        if rows:
            entries = np.concatenate([row for _, row in rows])
            if len(entries) > len(self._buffer):
                self._buffer = integers(2 * len(entries), self._buffer.device)
            overwrite(entries, self._buffer)
        self._rows = rows
        self._storage = storage


class StepInputs:
    """One layer group's arguments to the kernels. With `fixed_rows`, their addresses and sizes never change."""

    def __init__(self, device: torch.device, fixed_rows: int | None) -> None:
        self._fixed_rows = fixed_rows
        self._rows = self.spans = self.places = self.items = integers(0, device)
        self.demand: Demand | None = None

    def set_rows(self, spans: list[int], places: list[int]) -> None:
        """Sends what `PageTable.update` returned. A padding row's place is 0."""
        rows = self._fixed_rows or len(places)
        fields = _SPAN_FIELDS * self._fixed_rows if self._fixed_rows else len(spans)
        if (fields, rows) != (len(self.spans), len(self.places)):
            self._rows = integers(fields + rows, self._rows.device)
            self.spans = self._rows[:fields]
            self.places = self._rows[fields:]
        values = np.zeros(fields + rows, np.int64)
        values[: len(spans)] = spans
        values[fields : fields + len(places)] = places
        overwrite(values, self._rows)

    def set_plan(self, demand: Demand) -> None:
        """Makes and sends the plan for a demand, unless that is the same as the last."""
        if demand == self.demand:
            return
        items = plan(demand)
        count = most_decode_items(self._fixed_rows, demand) if self._fixed_rows else len(items)
        values = np.zeros(count * len(Item._fields), np.int64)
        values[: len(items) * len(Item._fields)] = list(chain.from_iterable(items))
        if count != len(self.items):
            self.items = integers(len(values), self.items.device).view(count, len(Item._fields))
        overwrite(values, self.items.view(-1))
        self.demand = demand
