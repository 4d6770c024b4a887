"""A step's way into the last stage of a pipeline, and its results' way back.

The last stage takes its orders in turn. But the worker comes back to it on behalf of a step that has just ended: for
the next drafts of its sequences, or for the draws that a grammar could not plan ahead. Behind the next step, those
would wait for all of it while the other stages stood idle. So the next step is held back until they have been sent.

    last stage    | finish A | draft A' | finish B ........ | draft B' | finish A' ....... |
    first stage   | B ...... |          | A' .............. |          | B' .............. |
"""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from cache.layout import BLOCK_TOKENS
from cache.table import Copy
from cache.views import BlockList, RollingState
from engine.execution.orders import Finish, StageLink, encode
from engine.execution.step import Work
from engine.kernels.batch import Span


class BlocksInUse(NamedTuple):
    """The blocks that some chunks and copies touch."""

    every: set[int]
    written: set[int]

    @classmethod
    def of(cls, copies: list[Copy], chunks: Iterable[Span | Work]) -> "BlocksInUse":
        read = {source for source, _ in copies}
        written = {target for _, target in copies}
        for chunk in chunks:
            for table in chunk.tables:
                if isinstance(table, BlockList):
                    read.update(table.blocks)
                    written.update(table.blocks[max(0, chunk.start // BLOCK_TOKENS - table.first) :])
                elif isinstance(table, RollingState):
                    written.add(table.block)
                    if table.snapshot:
                        written.add(table.snapshot[0])
                else:
                    written.update(block for kept in table.kept for block in kept.blocks)
        return cls(read | written, written)

    def is_apart_from(self, other: "BlocksInUse") -> bool:
        """Whether it makes no difference which of the two runs first."""
        return self.written.isdisjoint(other.every) and self.every.isdisjoint(other.written)


@dataclass(slots=True, eq=False)
class LastHop:
    """One step's order for the last stage, from its launch until its results are read."""

    finish: Finish
    order: bytes  # the same, encoded before anything that it refers to can change
    rows: object
    comes_back: bool  # its results may lead to an order that the next step should not be in the way of
    answer: Future[bytes] | None = None  # None while it is held back


class LastHops:
    """Sends the steps in flight to the last stage, in the order of their launches."""

    def __init__(self, link: StageLink) -> None:
        self._link = link
        self._hops: deque[LastHop] = deque()

    @property
    def oldest_step(self) -> int | None:
        """The number of the first step whose results have not been taken."""
        return self._hops[0].finish.step if self._hops else None

    def add(self, finish: Finish, rows: object, comes_back: bool) -> LastHop:
        hop = LastHop(finish, encode(finish), rows, comes_back)
        self._hops.append(hop)
        self.send_due()
        return hop

    def take(self, hop: LastHop) -> Future[bytes]:
        """Returns the answer to the oldest hop, which then no longer holds the others back."""
        oldest = self._hops.popleft()
        assert oldest is hop, "steps are collected in the order of their launches"
        return self._send(hop)

    def send_due(self) -> None:
        """Sends the hops up to the first that the worker may come back for."""
        for hop in self._hops:
            self._send(hop)
            if hop.comes_back:
                break

    def send_all(self) -> None:
        for hop in self._hops:
            self._send(hop)

    def make_way_for(self, copies: list[Copy], works: list[Work]) -> None:
        """Sends the hops that drafts must not overtake, since blocks are handed out in the order of the launches."""
        held = [hop.finish for hop in self._hops if hop.answer is None]
        if held:
            drafts = BlocksInUse.of(copies, works)
            if not all(drafts.is_apart_from(BlocksInUse.of(finish.copies, finish.spans)) for finish in held):
                self.send_all()

    def _send(self, hop: LastHop) -> Future[bytes]:
        if hop.answer is None:
            hop.answer = self._link.send(hop.order, hop.rows)
            hop.rows = None
        return hop.answer
