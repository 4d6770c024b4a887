"""How fast prompts are being read just now. A prompt's own count comes at its end, and includes what was cached."""

from bisect import bisect_left
from operator import itemgetter

RECENT_SECONDS = 2.0


class PromptRate:
    def __init__(self) -> None:
        self._steps: list[tuple[float, float, int]] = []  # the start, the end and the tokens of each that read any

    def observe(self, started: float, ended: float, tokens: int) -> None:
        if tokens:
            self._steps.append((started, ended, tokens))

    def at(self, now: float) -> float:
        """Tokens a second. A step that is longer than the window counts with all its time."""
        del self._steps[: bisect_left(self._steps, now - RECENT_SECONDS, key=itemgetter(1))]
        seconds = max(RECENT_SECONDS, now - self._steps[0][0]) if self._steps else RECENT_SECONDS
        return round(sum(map(itemgetter(2), self._steps)) / seconds, 1)
