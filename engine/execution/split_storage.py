"""The cache storages of all stages as one. Each has its own part of every block, under the same number."""

import threading
from collections.abc import Sequence
from itertools import accumulate, pairwise

from cache.storage import SlabStorage
from engine.execution.later_stages import LaterStages
from engine.execution.orders import CopyIn, CopyOut, Grow


class SplitStorage:
    """The `BlockStorage` of a pipeline. A whole block is its parts, one after the other."""

    def __init__(self, first: SlabStorage, later: LaterStages, block_bytes: Sequence[int]) -> None:
        """`block_bytes` has the size of every stage's part."""
        self._first = first
        self._later = later
        self._parts = [slice(start, end) for start, end in pairwise(accumulate(block_bytes, initial=0))]
        self._blocks = 0  # that every stage has
        self._launched_steps = 0
        self._committed_steps = 0
        self._committed = threading.Condition()

    def grow(self, blocks: int, insist: bool) -> bool:
        """Adds a slab in every stage, or answers that one has no room. The others then keep theirs for the next try."""
        wanted = self._blocks + blocks
        if not (self._first.grow_to(wanted, insist) and all(self._later.order_all(Grow(wanted, insist)))):
            return False
        self._blocks = wanted
        return True

    def note_launch(self) -> None:
        self._launched_steps += 1

    def note_commit(self) -> None:
        with self._committed:
            self._committed_steps += 1
            self._committed.notify_all()

    def wait_for_steps(self) -> None:
        """Returns once the steps that have been launched are committed.

        That they have run is not enough. One may have failed in a later stage, and only its commit takes back the
        blocks that its launch published. So the disk never gets those.
        """
        launched = self._launched_steps
        with self._committed:
            self._committed.wait_for(lambda: self._committed_steps >= launched)

    def copy_out(self, block: int, payload: memoryview) -> None:
        own, *others = self._parts
        self._first.copy_out(block, payload[own])
        for part, data in zip(others, self._later.ask_each([CopyOut(block)] * len(others)), strict=True):
            payload[part] = data

    def copy_in(self, block: int, payload: memoryview) -> None:
        own, *others = self._parts
        self._first.copy_in(block, payload[own])
        self._later.ask_each([CopyIn(block, bytes(payload[part])) for part in others])
