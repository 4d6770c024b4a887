"""What the cases that go through a cache share: sequences over blocks of their own, and the comparison of steps."""

from typing import NamedTuple

import torch

from cache.layout import CacheLayout
from cache.paged import BlockTables, PagedCache
from cache.pool import BlockPool
from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.startup.checks.findings import Findings, KernelError, row_errors, same_bits


class Chunk(NamedTuple):
    """One sequence's tokens in a step."""

    sequence: int
    start: int
    width: int

    @property
    def positions(self) -> range:
        return range(self.start, self.start + self.width)


Step = list[Chunk]


class ScratchSequences:
    """Made-up sequences in a cache of their own. A chunk that starts before the last one's end takes drafts back."""

    def __init__(self, layout: CacheLayout, device: torch.device, vocabulary: int = 1, adapters: int = 0) -> None:
        self._storage = SlabStorage(layout.block_bytes, device=device)
        self._cache = PagedCache(layout, BlockPool(None, layout.least_blocks, self._storage))
        self._vocabulary = vocabulary
        self._adapters = adapters
        self._tables: dict[int, BlockTables] = {}

    def batch(self, step: Step) -> Batch:
        """Commits what each sequence has before its chunk, and returns the step's batch."""
        spans = []
        for sequence, start, width in step:
            tokens = [(1009 * sequence + 101 * position + 7) % self._vocabulary for position in range(start + width)]
            if sequence in self._tables:
                self._cache.commit(self._tables[sequence], tokens, start)
            else:
                self._tables[sequence] = BlockTables(scope=b"%d" % sequence)
                self._cache.open(self._tables[sequence], tokens=[], reusable=0)
            tables = self._tables[sequence]
            if not self._cache.extend(tables, start, start + width, copies=[], insist=True):
                raise torch.OutOfMemoryError
            adapter = (sequence + 1) % (self._adapters + 1) - 1
            spans.append(Span(tokens[start:], start, [table.view() for table in tables.groups], adapter))
        return Batch(spans, self._storage)


def compare_steps(
    name: str, found: list[torch.Tensor], expected: list[torch.Tensor], jolted: list[torch.Tensor], rounding: float
) -> None:
    """Raises KernelError unless every row of every step is as near to the expected one as rounding explains.

    How much a layer magnifies rounding depends on its weights. `jolted` shows that: it is the reference's result for
    inputs that were moved by more than rounding would.
    """
    spread = max(float(row_errors(one, other).max()) for one, other in zip(jolted, expected, strict=True))
    for number, (one, other) in enumerate(zip(found, expected, strict=True), 1):
        if not (row_errors(one, other) <= 4 * rounding + 2 * spread).all():
            raise KernelError(f"the result of {name} differs from the reference, in step {number}")


def note_if_varying(name: str, tokens: list[list[int]], found: list[torch.Tensor], findings: Findings) -> None:
    """Notes if a token's bits differ between steps. `tokens` names the token in each row of each step."""
    known: dict[int, torch.Tensor] = {}
    for numbers, rows in zip(tokens, found, strict=True):
        for number, row in zip(numbers, rows, strict=True):
            if not same_bits(known.setdefault(number, row), row):
                findings.note_varying(name, 1)
