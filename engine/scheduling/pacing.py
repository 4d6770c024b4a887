"""Times the steps, so that neither a long prompt nor an expensive grammar holds up the other requests' streams.

How a prompt is cut into chunks and when a token is computed change no result, so this is free to follow the clock.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Collection, Sequence
from operator import attrgetter
from statistics import median
from typing import NamedTuple

# A step with a prompt in it aims at this many times the length of one without. A shared machine can double that.
_PAUSE = 3
_LEAST_TOKENS = 8
_LEAST_PADDED_TOKENS = 24  # a GPU runs fewer much as it does drafts, and such a step says nothing of longer ones
_MOST_ROW_SECONDS = 0.1  # that a step may spend on its rows in order to make up for its fixed cost
_UNLIKE = 1.5  # the least ratio of two steps' sizes at which the difference of their lengths stands out from noise
_REMEMBERED = 8  # steps, or pairs of them
_MASK_SHARE = 0.75  # of the time that the rest of a step takes
RECENT_SECONDS = 2.0  # over which the rate of prompt tokens is taken


def usual_step_seconds(usual: float, latest: float) -> float:
    """Updates a running estimate of a step's length, which is 0 before the first step.

    It is quick to fall and slow to rise, so that one slow step allows no long pause.
    """
    return min(latest, 0.8 * (usual or latest) + 0.2 * latest)


class _PlainCost:
    """What a step with a prompt costs where it is not padded, as on the CPU.

    Its fixed cost, the reading of the weights, is the usual step's too, and so leaves room for rows in any pause.
    """

    def __init__(self) -> None:
        self._row_seconds = 0.0  # in the last step with a prompt, which knows how far into it attention has to read
        self._further_rows = 0  # that decode, beyond the first: they take their part of the step too

    def observe(self, seconds: float, rows: int, prompt_tokens: int) -> None:
        self._further_rows = max(0, rows - prompt_tokens - 1)
        if prompt_tokens >= _LEAST_TOKENS:
            self._row_seconds = seconds / rows

    def tokens_within(self, seconds: float) -> int:
        """How many prompt tokens a step of this length can read."""
        rows = int(seconds / self._row_seconds) if self._row_seconds else 0
        return max(_LEAST_TOKENS, rows - self._further_rows)


class _PaddedStep(NamedTuple):
    size: int
    seconds: float


class _PaddedCost:
    """What a step with a prompt costs on a GPU: a fixed part, and a part for each row of the size that it is padded to.

    The fixed part can be many decode steps long, since the host launches such a step in pieces and its rows reach all
    the experts. Two steps in a row of unlike sizes tell the parts apart.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._last: _PaddedStep | None = None
        self._steps = 0
        self._fixed_seconds: deque[float] = deque(maxlen=_REMEMBERED)  # as each of the latest pairs of steps gave it
        self._decoding_rows: deque[int] = deque([0], maxlen=_REMEMBERED)  # which vary with the drafts

    def observe(self, seconds: float, rows: int, prompt_tokens: int) -> None:
        self._decoding_rows.append(rows - prompt_tokens)
        if prompt_tokens < _LEAST_PADDED_TOKENS:
            return
        step = _PaddedStep(max(rows, self._size_for(rows)), seconds)
        if self._last:
            small, large = sorted([self._last, step])
            if large.size >= _UNLIKE * small.size:
                row_seconds = max(0.0, large.seconds - small.seconds) / (large.size - small.size)
                self._fixed_seconds.append(max(0.0, min(small.seconds, large.seconds) - row_seconds * small.size))
        self._last = step
        self._steps += 1

    def tokens_within(self, seconds: float) -> int:
        """How many prompt tokens fill the largest size that takes this long, or as long as its fixed part calls for."""
        decoding = max(self._decoding_rows)
        least = self._size_for(decoding + _LEAST_PADDED_TOKENS)
        size = max(least, self._size_within(self._rows_within(seconds)))
        if self._last and self._steps % _REMEMBERED == 1:  # now and then a step of another size, to compare with
            if size >= 2 * least:
                size = self._size_within(size // 2)
            elif self._last.seconds < _MOST_ROW_SECONDS:
                size = self._size_for(2 * size)
        return max(_LEAST_TOKENS, size - decoding)

    def _rows_within(self, seconds: float) -> int:
        """How many rows to aim at. The last step knows how far into its prompt attention has to read."""
        if self._last is None:
            return 0
        fixed = median(self._fixed_seconds) if self._fixed_seconds else 0.0
        for_rows = max(seconds - fixed, min((_PAUSE - 1) * fixed, _MOST_ROW_SECONDS))
        # At most twice as many as before, since noise can hide a small part beside the fixed one.
        took = max(self._last.seconds - fixed, for_rows / 2)
        return int(self._last.size * for_rows / took)

    def _size_for(self, rows: int) -> int:
        """The least size that holds the rows, or else the largest."""
        return self._sizes[min(bisect_left(self._sizes, rows), len(self._sizes) - 1)]

    def _size_within(self, rows: int) -> int:
        """The largest size that the rows fill, or else the least."""
        return self._sizes[max(0, bisect_right(self._sizes, rows) - 1)]


class PromptPace:
    """Decides how many prompt tokens a step may read while other sequences wait for their next token."""

    def __init__(self, step_sizes: Sequence[int] = ()) -> None:
        """`step_sizes` are those to which the back end pads a step with a prompt, if it does."""
        self.last_step_seconds = 0.0
        self._usual_seconds = 0.0  # of a step that only decodes
        self._cost = _PaddedCost(step_sizes) if step_sizes else _PlainCost()

    @property
    def allowance(self) -> int:
        """The most prompt tokens for the next step."""
        if not self._usual_seconds:
            return 1  # such a step shows the usual length
        return self._cost.tokens_within(_PAUSE * self._usual_seconds)

    @property
    def spare_seconds(self) -> float:
        """How long other work may take between two steps. It is 0 while nobody is decoding."""
        return (_PAUSE - 1) * self._usual_seconds

    def observe(self, seconds: float, rows: int, prompt_tokens: int) -> None:
        """Notes a step that computed `rows` tokens, of which `prompt_tokens` belonged to prompts."""
        self.last_step_seconds = seconds
        self._cost.observe(seconds, rows, prompt_tokens)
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
