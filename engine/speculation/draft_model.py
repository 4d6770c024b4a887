"""Drafts with a smaller model.

Its layers are further groups in the target's pool and compute the same positions, so prefix hits, forks,
preemption and rollback need nothing of their own.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from cache.storage import SlabStorage
from engine.execution.sampler import Sampler, Turn
from engine.kernels.batch import Batch, Span
from engine.models.interface import Model
from engine.scheduling.sequence import Sequence, Window
from engine.speculation.pace import Acceptance, break_even


@dataclass(slots=True)
class _Record:
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(0.6))
    start: int = 0  # the position of the last step's first draft
    drafts: list[int] = field(default_factory=list)


class ModelDrafter:
    def __init__(
        self, model: Model, sampler: Sampler, storage: SlabStorage, cost: float, most: int, pinned: bool
    ) -> None:
        """`cost` is that of one of the model's steps, as a share of the target's."""
        self._model = model
        self._sampler = sampler
        self._storage = storage
        self._cost = cost
        self._most = most
        self._pinned = pinned
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, room: int, sequences: int) -> list[int]:
        """Only holds the places, which `fill` writes to when the step runs."""
        record = self._records.setdefault(sequence, _Record())
        right = [draft == token for draft, token in zip(record.drafts, sequence.tokens[record.start :], strict=False)]
        record.acceptance.update(sum(right), len(right))
        record.drafts = []
        worth = 0.0 if self._pinned else break_even(sequences) + self._cost
        return [0 for length in range(1, min(room, self._most) + 1) if record.acceptance.rate**length >= worth]

    def fill(self, windows: list[Window]) -> None:
        """Computes each window's known tokens, then its drafts one by one, with the target's own random numbers."""
        made = 0
        while windows:
            batch = Batch([self._span(window, made) for window in windows], self._storage)
            wanting = [i for i, window in enumerate(windows) if len(window.drafts) > made]
            hidden = self._model.forward(batch, [batch.first_rows[i + 1] - 1 for i in wanting])
            windows = [windows[i] for i in wanting]
            turns = [Turn(row, window.sequence, window.drafts[:made]) for row, window in enumerate(windows)]
            tokens = self._sampler.draw(self._model.logits(hidden), turns) if turns else []
            for window, token in zip(windows, tokens, strict=True):
                window.drafts[made] = max(0, token)  # a draft model's failure is only a wrong guess
                record = self._records[window.sequence]
                record.start, record.drafts = window.known_end, window.drafts
            made += 1

    def _span(self, window: Window, made: int) -> Span:
        tables = window.sequence.holding.tables
        if made:
            return Span([window.drafts[made - 1]], window.known_end + made - 1, tables)
        last = self._sampler.vocabulary - 1  # a prompt may hold ids from the padding of the target's wider head
        known = window.sequence.tokens[window.start : window.end]
        return Span([min(token, last) for token in known], window.start, tables)
