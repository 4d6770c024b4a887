"""How far one request is suspected of killing the worker, or of making its steps fail.

Each such fault counts against every request that was there, and a request's own progress clears it. Suspects go to
the worker one at a time, then with nobody beside them, and only a fault while alone convicts.
"""

from dataclasses import dataclass

# The strikes from which a request is a suspect, runs alone, and is given up.
_SUSPECT = 2
_ALONE = 4
_GUILTY = 6
# A request that gets a little further each time could otherwise cost one worker for each of its tokens.
_MANY_FAULTS = 10
_TOKENS_AFTER_MANY = 256


@dataclass(slots=True)
class Suspicion:
    """The faults that one request has been present at, as strikes against it."""

    deaths: int = 0
    _faults: int = 0
    _strikes: int = 0
    _tokens_to_clear: int = 0

    @property
    def suspect(self) -> bool:
        return self._strikes >= _SUSPECT

    @property
    def runs_alone(self) -> bool:
        return self._strikes >= _ALONE

    def progressed(self, tokens: int) -> None:
        """Notes that the request got so many tokens, which may clear its strikes."""
        self._tokens_to_clear -= tokens
        if self._tokens_to_clear <= 0:
            self._strikes = 0

    def witnessed_death(self, from_outside: bool) -> bool:
        """Counts a worker's death against the request, and returns whether that convicts it.

        A kill from outside counts half: it may be for lack of memory, or anybody's doing.
        """
        was_alone = self.runs_alone
        self.deaths += 1
        self._strike(1 if from_outside else 2)
        return was_alone and self._strikes >= _GUILTY

    def witnessed_failed_step(self) -> None:
        """Counts a failed step that the request shared with others.

        This never convicts: the worker itself fails a request that is alone in such a step.
        """
        self._strike(2)

    def _strike(self, strikes: int) -> None:
        self._faults += 1
        self._strikes += strikes
        self._tokens_to_clear = _TOKENS_AFTER_MANY if self._faults > _MANY_FAULTS else 1
