"""Keeps grammars' masks to less than half of the worker's time, while anyone else is running.

A request whose masks are dear sits steps out. That changes no result, so this is free to follow the clock.
"""

from collections.abc import Collection

_SHARE = 0.75  # of the time that the rest of a step takes


class MaskPace:
    def __init__(self) -> None:
        self._debt = 0.0
        self._dear: set[int] = set()

    def resting(self, running: Collection[int]) -> set[int]:
        """Those of the running requests that sit the next step out. It is never all of them."""
        if self._debt and self._dear.issuperset(running):
            self._debt = 0.0
        if not self._debt:
            self._dear = set()
        return self._dear

    def observe(self, step_seconds: float, mask_seconds: dict[int, float]) -> None:
        """`mask_seconds` has each request of the step that has a grammar."""
        masks = sum(mask_seconds.values())
        allowed = _SHARE * max(0.0, step_seconds - masks)
        self._debt = max(0.0, self._debt + masks - allowed)
        if masks > allowed:
            self._dear |= {request for request, own in mask_seconds.items() if own > allowed / len(mask_seconds)}
