"""Who goes first: tenants by how little of the server they hold, and each tenant's own sequences by priority.

A priority is never compared with another tenant's, so it cannot take anything from one.
"""

import itertools
import math
from bisect import insort
from collections import defaultdict
from collections.abc import Container, Iterator

from cache.paged import PagedCache
from engine.scheduling.sequence import Sequence


def _precedence(sequence: Sequence) -> tuple[int, int, int, int]:
    """Orders the sequences of one tenant."""
    return sequence.caller.priority, sequence.arrival, sequence.request, sequence.choice


class FairQueue:
    """Holds the waiting sequences, and ranks them and the running ones alike.

    A tenant's share is its part of the slots or of the blocks, whichever is larger. A sequence ranks by the share of
    its tenant's sequences that precede it. Ties go to the tenant whose last sequence ended longest ago: preemption
    never changes that order, so the one at its front keeps its best sequence running until something ends.
    """

    def __init__(self, cache: PagedCache, slots: int) -> None:
        self._layout = cache.layout
        self._blocks = cache.pool.capacity or math.inf
        self._slots = slots
        self._queues: dict[str, list[Sequence]] = {}  # by tenant; none is empty
        self._turns: dict[str, int] = {}  # when each tenant came, or its last sequence ended
        self._clock = itertools.count()

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    @property
    def contested(self) -> bool:
        """Whether several tenants have sequences here."""
        return len(self._turns) > 1

    def add(self, sequence: Sequence) -> None:
        self._turns.setdefault(sequence.caller.tenant, next(self._clock))
        insort(self._queues.setdefault(sequence.caller.tenant, []), sequence, key=_precedence)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.caller.tenant]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.caller.tenant]

    def end_turn(self, tenant: str) -> None:
        """Notes that one of the tenant's sequences has ended, which puts it last in ties."""
        self._turns[tenant] = next(self._clock)

    def first(self, running: list[Sequence], without: Container[str] = ()) -> Sequence | None:
        """The waiting sequence to start next, of any tenant but those named."""
        heads = [queue[0] for tenant, queue in self._queues.items() if tenant not in without]
        if len(heads) > 1:
            shares = self._shares(running)
            return min(heads, key=lambda head: self._rank(head, shares))
        return heads[0] if heads else None

    def sort(self, running: list[Sequence]) -> None:
        """Puts the running sequences in order of rank, and forgets the tenants that have left."""
        running.sort(key=_precedence)
        if self.contested:
            present = {*self._queues, *(sequence.caller.tenant for sequence in running)}
            self._turns = {tenant: turn for tenant, turn in self._turns.items() if tenant in present}
        if self.contested:  # still
            shares: dict[str, float] = {}
            ranks = {}
            for sequence, share in self._accumulate(running):
                ranks[sequence] = self._rank(sequence, shares)
                shares[sequence.caller.tenant] = share
            running.sort(key=ranks.__getitem__)

    def outranks(self, waiting: Sequence, running: list[Sequence], place: int) -> bool:
        """Whether `waiting` would come before `running[place]`, were it to start behind its tenant's others."""
        return self._rank(waiting, self._shares(running)) < self._rank(running[place], self._shares(running[:place]))

    def may_preempt(self, waiting: Sequence, running: list[Sequence]) -> bool:
        """Whether `waiting` may take the blocks of the last of `running`.

        That one's tenant must be left with no less, which keeps two tenants from taking blocks to and fro.
        """
        tenant = waiting.caller.tenant
        left = self._shares(running[:-1]).get(running[-1].caller.tenant, 0.0)
        if all(sequence.caller.tenant != tenant for sequence in running):
            return left > 0
        return left >= self._shares([*running, waiting])[tenant]

    def _rank(self, sequence: Sequence, shares: dict[str, float]) -> tuple[float, int]:
        return shares.get(sequence.caller.tenant, 0.0), self._turns[sequence.caller.tenant]

    def _shares(self, sequences: list[Sequence]) -> dict[str, float]:
        """The share that each tenant has with these sequences."""
        return {sequence.caller.tenant: share for sequence, share in self._accumulate(sequences)}

    def _accumulate(self, sequences: list[Sequence]) -> Iterator[tuple[Sequence, float]]:
        """Each sequence with its tenant's share so far. A shared block counts for each of its holders."""
        slots: defaultdict[str, int] = defaultdict(int)
        blocks: defaultdict[str, int] = defaultdict(int)
        for sequence in sequences:
            tenant = sequence.caller.tenant
            slots[tenant] += 1
            blocks[tenant] += self._layout.peak_blocks(len(sequence.tokens))
            yield sequence, max(slots[tenant] / self._slots, blocks[tenant] / self._blocks)
