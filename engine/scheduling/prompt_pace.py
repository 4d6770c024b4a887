"""How many prompt tokens a step may read while other sequences wait for their next token.

Chunking changes no result, so this is free to follow the clock.
"""

# A step with a prompt in it aims at this many times the length of one without. A shared machine can double that.
_PAUSE = 3
_LEAST_TOKENS = 8


class PromptPace:
    def __init__(self) -> None:
        self._usual_seconds = 0.0  # of a step that only decodes
        self._row_seconds = 0.0  # in the last step with a prompt, which knows how far into it attention has to read
        self._further_rows = 0  # that decode, beyond the first: they take their part of the step too

    @property
    def allowance(self) -> int:
        if not self._usual_seconds:
            return 1  # such a step shows the usual length
        rows = int(_PAUSE * self._usual_seconds / self._row_seconds) if self._row_seconds else 0
        return max(_LEAST_TOKENS, rows - self._further_rows)

    @property
    def spare_seconds(self) -> float:
        """That other work may take between two steps. It is 0 while nobody is decoding."""
        return (_PAUSE - 1) * self._usual_seconds

    def observe(self, seconds: float, rows: int, prompt_tokens: int) -> None:
        self._further_rows = max(0, rows - prompt_tokens - 1)
        if prompt_tokens >= _LEAST_TOKENS:
            self._row_seconds = seconds / rows
        if rows == prompt_tokens:  # nobody is decoding, and the next who do will have a pace of their own
            self._usual_seconds = 0.0
        elif prompt_tokens <= 1:  # quick to fall and slow to rise, so that one slow step allows no long pause
            self._usual_seconds = min(seconds, 0.8 * (self._usual_seconds or seconds) + 0.2 * seconds)
