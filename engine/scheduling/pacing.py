"""Times the steps, so that neither a long prompt nor an expensive grammar holds up the other requests' streams.

How a prompt is cut into chunks and when a token is computed change no result, so this is free to follow the clock.
"""

from bisect import bisect_left
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

# A step with a prompt in it aims at this many times the length of one without. A shared machine can double that.
_PAUSE = 3
_LEAST_TOKENS = 8
_MASK_SHARE = 0.75  # of the time that the rest of a step takes
RECENT_SECONDS = 2.0  # over which the rate of prompt tokens is taken


def usual_step_seconds(usual: float, latest: float) -> float:
    """Updates a running estimate of a step's length, which is 0 before the first step.

    It is quick to fall and slow to rise, so that one slow step allows no long pause.
    """
    return min(latest, 0.8 * (usual or latest) + 0.2 * latest)


class PromptPace:
    """Decides how many prompt tokens a step may read while other sequences wait for their next token."""

    def __init__(self) -> None:
        self.last_step_seconds = 0.0
        self._usual_seconds = 0.0  # of a step that only decodes
        self._row_seconds = 0.0  # in the last step with a prompt, which knows how far into it attention has to read
        self._further_rows = 0  # that decode, beyond the first: they take their part of the step too

    @property
    def allowance(self) -> int:
        """The most prompt tokens for the next step."""
        if not self._usual_seconds:
            return 1  # such a step shows the usual length
        rows = int(_PAUSE * self._usual_seconds / self._row_seconds) if self._row_seconds else 0
        return max(_LEAST_TOKENS, rows - self._further_rows)

    @property
    def spare_seconds(self) -> float:
        """How long other work may take between two steps. It is 0 while nobody is decoding."""
        return (_PAUSE - 1) * self._usual_seconds

    def observe(self, seconds: float, rows: int, prompt_tokens: int) -> None:
        """Notes a step that computed `rows` tokens, of which `prompt_tokens` belonged to prompts."""
        self.last_step_seconds = seconds
        self._further_rows = max(0, rows - prompt_tokens - 1)
        if prompt_tokens >= _LEAST_TOKENS:
            self._row_seconds = seconds / rows
        if rows == prompt_tokens:  # nobody is decoding, and the next who do will have a pace of their own
            self._usual_seconds = 0.0
        elif prompt_tokens <= 1:
            self._usual_seconds = usual_step_seconds(self._usual_seconds, seconds)


class MaskPace:
    """Keeps grammars' masks to less than half of the worker's time, while anyone else is running.

    A request whose masks are expensive sits steps out until the others have made up for them.
    """

    def __init__(self) -> None:
        self._debt = 0.0  # seconds that masks have taken beyond their share
        self._expensive: set[int] = set()

    def resting(self, running: Collection[int]) -> set[int]:
        """The running requests that sit the next step out. It is never all of them."""
        if self._debt and self._expensive.issuperset(running):
            self._debt = 0.0
        if not self._debt:
            self._expensive = set()
        return self._expensive

    def observe(self, step_seconds: float, mask_seconds: dict[int, float]) -> None:
        """Notes a step. `mask_seconds` has the time that each request with a grammar spent on its masks."""
        masks = sum(mask_seconds.values())
        allowed = _MASK_SHARE * max(0.0, step_seconds - masks)
        self._debt = max(0.0, self._debt + masks - allowed)
        if masks > allowed:
            fair_part = allowed / len(mask_seconds)
            self._expensive |= {request for request, own in mask_seconds.items() if own > fair_part}


class _PromptStep(NamedTuple):
    started: float
    ended: float
    tokens: int


class PromptRate:
    """Measures how fast prompts are being read just now.

    A request's own count of prompt tokens will not do, since it comes at the prompt's end and includes what was cached.
    """

    def __init__(self) -> None:
        self._steps: list[_PromptStep] = []  # the recent ones that read any of a prompt

    def observe(self, started: float, ended: float, tokens: int) -> None:
        if tokens:
            self._steps.append(_PromptStep(started, ended, tokens))

    def at(self, now: float) -> float:
        """Prompt tokens a second. A step that began more than `RECENT_SECONDS` ago counts with all its time."""
        first_recent = bisect_left(self._steps, now - RECENT_SECONDS, key=attrgetter("ended"))
        del self._steps[:first_recent]
        if not self._steps:
            return 0.0
        seconds = max(RECENT_SECONDS, now - self._steps[0].started)
        tokens = sum(map(attrgetter("tokens"), self._steps))  # without a loop in Python, since every step asks
        return round(tokens / seconds, 1)
