"""How far one request is suspected of killing the worker.

Each death counts against every request that the worker held, and a request's own progress clears it. Suspects go to
the worker one at a time, then with nobody beside them, and only a death while alone convicts.
"""

from dataclasses import dataclass

_SUSPECT, _ALONE, _GUILTY = 2, 4, 6
# A request that gets a little further each time could otherwise cost one worker for each of its tokens.
_MANY_DEATHS, _TOKENS_AFTER_MANY = 10, 256


@dataclass(slots=True)
class Suspicion:
    deaths: int = 0
    _strikes: int = 0
    _tokens_to_clear: int = 0

    @property
    def suspect(self) -> bool:
        return self._strikes >= _SUSPECT

    @property
    def runs_alone(self) -> bool:
        return self._strikes >= _ALONE

    def progressed(self, tokens: int) -> None:
        self._tokens_to_clear -= tokens
        if self._tokens_to_clear <= 0:
            self._strikes = 0

    def witnessed_death(self, from_outside: bool) -> bool:
        """Whether this convicts the request. A kill counts half: it may be for lack of memory, or anybody's doing."""
        was_alone = self.runs_alone
        self.deaths += 1
        self._strikes += 1 if from_outside else 2
        self._tokens_to_clear = _TOKENS_AFTER_MANY if self.deaths > _MANY_DEATHS else 1
        return was_alone and self._strikes >= _GUILTY
