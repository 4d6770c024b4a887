"""Gives batch work a small share of the worker's time beside interactive requests, and all of it when there are none.

When a token is computed changes no result, so this is free to follow the clock.
"""

from typing import NamedTuple

_SHARE = 1 / 8
_STEP_LENGTH = 2  # that a step of batch work aims at, in usual interactive steps
_LEAST_TOKENS = 8


class Turn(NamedTuple):
    """Whose step comes next."""

    is_batch: bool
    most_tokens: int | None = None  # set for a step of batch work that interactive requests wait for


_INTERACTIVE, _BATCH = Turn(is_batch=False), Turn(is_batch=True)


class BatchShare:
    """Interactive steps earn time for batch work, which spends it in short steps of its own, never two in a row."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._tokens = min(_LEAST_TOKENS, max_tokens)
        self._earned_seconds = 0.0  # below 0 after batch work has overrun
        self._usual_seconds = 0.0  # of an interactive step
        self._is_due = False

    @property
    def step_seconds(self) -> float:
        """How long a step of batch work should take while interactive requests wait for it."""
        return _STEP_LENGTH * self._usual_seconds

    def next_turn(self, has_interactive: bool, has_batch: bool) -> Turn:
        if not has_interactive:
            return _BATCH
        if has_batch and self._is_due:
            return Turn(is_batch=True, most_tokens=self._tokens)
        return _INTERACTIVE

    def observe_interactive(self, seconds: float, batch_part: float = 0.0) -> None:
        """Notes an interactive step that batch work waited for. `batch_part` of it went to batch work all the same."""
        # Quick to fall and slow to rise, so that one slow step allows no long pause.
        self._usual_seconds = min(seconds, 0.8 * (self._usual_seconds or seconds) + 0.2 * seconds)
        if self._earned_seconds < self.step_seconds:  # no more is saved up than one step spends
            self._earned_seconds += seconds * (1 - batch_part) * _SHARE / (1 - _SHARE)
        self._earned_seconds -= seconds * batch_part
        self._is_due = self._earned_seconds >= self.step_seconds

    def observe_batch(self, seconds: float, tokens: int) -> None:
        """Notes a step of batch work that interactive requests waited for, and sizes the next one by it."""
        self._is_due = False
        if not (tokens and seconds):  # so that work which cannot run does not try at every step
            self._earned_seconds -= max(seconds, self._usual_seconds)
            return
        self._earned_seconds -= seconds
        fitting = int(tokens * self.step_seconds / seconds)
        self._tokens = min(max(_LEAST_TOKENS, fitting), self._max_tokens)
