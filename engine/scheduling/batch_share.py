"""Gives batch work a small share of the worker's time beside interactive requests, and all of it when there are none.

When a token is computed changes no result, so this is free to follow the clock.
"""

from typing import NamedTuple

from engine.scheduling.pacing import usual_step_seconds

_SHARE = 1 / 8
_STEP_LENGTH = 2  # that a short turn aims at, in usual interactive steps
_LEAST_TOKENS = 8


class WorkerTurn(NamedTuple):
    """Says whose the next step is: the interactive requests', or batch work's."""

    is_batch: bool
    most_tokens: int | None = None  # the budget of a short turn
    seconds: float = 0.0  # how long a short turn should take

    @property
    def is_short(self) -> bool:
        """Whether this is a step of batch work that interactive requests wait for."""
        return self.most_tokens is not None


class PromotedWork(NamedTuple):
    """What batch work took of an interactive step, after `Lanes` had promoted it."""

    part: float  # of the step's time, from 0 to 1
    is_alone: bool = False  # no interactive sequence was there to be held up


_INTERACTIVE = WorkerTurn(is_batch=False)
_BATCH = WorkerTurn(is_batch=True)


class BatchShare:
    """Decides whose turn each step is, for every workload of the worker.

    Interactive steps earn time for batch work, which spends it in short turns of its own, never two in a row.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._tokens = min(_LEAST_TOKENS, max_tokens)  # for the next short turn
        self._earned_seconds = 0.0  # below 0 after batch work has overrun
        self._usual_seconds = 0.0  # of an interactive step
        self._is_due = False

    def next_turn(self, has_interactive_work: bool, has_batch_work: bool) -> WorkerTurn:
        if not has_interactive_work:
            return _BATCH
        if has_batch_work and self._is_due:
            return WorkerTurn(is_batch=True, most_tokens=self._tokens, seconds=self._short_seconds)
        return _INTERACTIVE

    def observe(
        self, turn: WorkerTurn, seconds: float, tokens: int, has_batch_work: bool, promoted: PromotedWork | None
    ) -> None:
        """Accounts for a step that has ended. It counts only if one kind of work waited for the other."""
        if turn.is_short:
            self._spend(seconds, tokens)
        elif promoted:
            if not promoted.is_alone:
                self._earn(seconds, promoted.part)
        elif has_batch_work and not turn.is_batch:
            self._earn(seconds, batch_part=0.0)

    @property
    def _short_seconds(self) -> float:
        """How long a short turn should take."""
        return _STEP_LENGTH * self._usual_seconds

    def _earn(self, seconds: float, batch_part: float) -> None:
        """Credits batch work for an interactive step, and charges it for the `batch_part` that it had of that."""
        self._usual_seconds = usual_step_seconds(self._usual_seconds, seconds)
        if self._earned_seconds < self._short_seconds:  # no more is saved up than one turn spends
            self._earned_seconds += seconds * (1 - batch_part) * _SHARE / (1 - _SHARE)
        self._earned_seconds -= seconds * batch_part
        self._is_due = self._earned_seconds >= self._short_seconds

    def _spend(self, seconds: float, tokens: int) -> None:
        """Charges batch work for a short turn, and sizes the next one by it."""
        self._is_due = False
        if not (tokens and seconds):  # so that work which cannot run does not try at every step
            self._earned_seconds -= max(seconds, self._usual_seconds)
            return
        self._earned_seconds -= seconds
        fitting = int(tokens * self._short_seconds / seconds)
        self._tokens = min(max(_LEAST_TOKENS, fitting), self._max_tokens)
