"""When a model's background work, which otherwise gives way to clients, has the memory to itself."""

from dataclasses import dataclass

LEAST_SECONDS = 15.0
_TURNS_OF_WAITING = 4  # before each turn, so that clients have at least four fifths of the time


@dataclass
class BackgroundTurn:
    seconds: float = LEAST_SECONDS  # at least as long as the model takes to load
    is_running: bool = False
    _last_chance: float = 0.0  # when the latest turn ended, or the latest claim for one failed
    _failed_claims: int = 0  # since the latest turn

    @property
    def claim_seconds(self) -> float:
        """How long the models in the way may be kept from new requests, while they finish those that they have.

        It doubles with each failure, so that the turn comes in the end however long those requests are.
        """
        return float(self.seconds * 2**self._failed_claims)

    def is_due(self, waiting_since: float, now: float) -> bool:
        """Whether background work that arrived at `waiting_since` has been passed over for long enough."""
        return now >= max(waiting_since, self._last_chance) + _TURNS_OF_WAITING * self.claim_seconds

    def postpone(self, now: float) -> None:
        self._last_chance = now
        self._failed_claims += 1

    def end(self, now: float) -> None:
        self.is_running = False
        self._last_chance = now
        self._failed_claims = 0
