"""Decides how many tokens a draft model is to guess. The runner has it guess them."""

from weakref import WeakKeyDictionary

from engine.scheduling.sequence import Sequence
from engine.speculation.pace import Acceptance, break_even


class ModelDrafter:
    def __init__(self, cost: float, most: int, pinned: bool) -> None:
        """`cost` is that of one of the model's steps, as a share of the target's."""
        self._cost, self._most, self._pinned = cost, most, pinned
        self._acceptances: WeakKeyDictionary[Sequence, Acceptance] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, room: int, sequences: int) -> list[int]:
        """Only holds the places."""
        acceptance = self._acceptances.setdefault(sequence, Acceptance(0.6))
        acceptance.update(*sequence.last_guesses)
        sequence.last_guesses = 0, 0
        worth = 0.0 if self._pinned else break_even(sequences) + self._cost
        return [0 for length in range(1, min(room, self._most) + 1) if acceptance.rate**length >= worth]
