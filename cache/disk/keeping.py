"""Decides which of a sequence's blocks go to disk.

Keys and values and rolling windows all do. A recurrent state is large, and a block of compressed rows changes at each
boundary, so those go only where a later request is likely to resume.
"""

from collections.abc import Callable, Container, Iterable

from cache.layout import BLOCK_TOKENS
from cache.paged import BlockTables
from cache.prefix import Key

_LONG_REPLY_BLOCKS = 8  # a shorter reply is quick to read again


class Keeping:
    """For one running sequence. Boundaries are counted in blocks."""

    def __init__(
        self, own: BlockTables, hit: int, most_blocks: int, known: Container[Key], on_disk: Callable[[Key], bool]
    ) -> None:
        """A sequence that would fill more than `most_blocks` keeps its head, without which its tail is of no use."""
        self._own, self._hit, self._known = own, hit, known
        self._every = [group for group, table in enumerate(own.groups) if table.kept_at_every_boundary]
        self._others = [table for table in own.groups if not table.kept_at_every_boundary]
        states = sum(len(table.keys_at([b""], 1)) for table in self._others)  # the blocks of one
        self._last = (most_blocks - states) // len(self._every) if self._every else 2**62 * (most_blocks >= states)
        self._reached = max(0, hit - 1)
        self._points = [hit] if hit and all(map(on_disk, self._states(hit))) else []

    def after(self, computed: int) -> list[Key]:
        """The keys that are due now."""
        new = range(self._reached + 1, min(computed // BLOCK_TOKENS, self._last) + 1)
        self._reached = max(self._reached, new.stop - 1)
        keys = self._plain(new)
        junction, turn = (mark // BLOCK_TOKENS for mark in self._own.marks)
        # A rolling window has no snapshot at the turn, but one at the prompt's last boundary.
        for boundary in (junction, turn, turn + 1) if self._others else ():
            if boundary in new and not (boundary == turn + 1 != junction and turn in self._points):
                keys += self._point(boundary)
        return keys

    def at_end(self) -> list[Key]:
        """All that it has used, tails before heads, which is the order to evict them in."""
        if self._others and self._reached >= max([self._hit, *self._points]) + _LONG_REPLY_BLOCKS:
            for boundary in (self._reached - 1, self._reached):  # a next turn may drop the last few tokens
                self._point(boundary)
        states = [key for boundary in sorted(self._points, reverse=True) for key in self._states(boundary)]
        return states + self._plain(range(min(self._reached, self._last), 0, -1))

    def _plain(self, boundaries: Iterable[int]) -> list[Key]:
        return [(group, self._own.hashes[boundary - 1]) for boundary in boundaries for group in self._every]

    def _states(self, boundary: int) -> list[Key]:
        return [key for table in self._others for key in table.keys_at(self._own.hashes, boundary)]

    def _point(self, boundary: int) -> list[Key]:
        """Its states, if every group could resume there."""
        needed = (key for table in self._own.groups for key in table.keys_at(self._own.hashes, boundary))
        if boundary in self._points or not all(key in self._known for key in needed):
            return []
        self._points.append(boundary)
        return self._states(boundary)
