"""Decides which of a sequence's blocks go to disk.

Keys and values and rolling windows all do. A recurrent state is large, and a block of compressed rows changes at each
boundary. Those two are called states here, and go only at checkpoints: where a later request is likely to resume.
"""

import sys
from collections.abc import Callable, Container, Iterable

from cache.layout import BLOCK_TOKENS
from cache.paged import BlockTables
from cache.prefix import Key

_LONG_REPLY_BLOCKS = 8  # a shorter reply is quick to read again


class DiskSelection:
    """Chooses the keys to keep on disk for one running sequence. Boundaries are counted in blocks."""

    def __init__(
        self, own: BlockTables, hit: int, most_blocks: int, known: Container[Key], on_disk: Callable[[Key], bool]
    ) -> None:
        """A sequence that would fill more than `most_blocks` keeps its head, without which its tail is of no use."""
        self._own = own
        self._hit = hit
        self._known = known
        self._plain_groups = [group for group, table in enumerate(own.groups) if table.kept_at_every_boundary]
        self._state_tables = [table for table in own.groups if not table.kept_at_every_boundary]
        self._last_boundary = self._last_boundary_within(most_blocks)
        self._reached = max(0, hit - 1)
        self._checkpoints: list[int] = []
        if hit and all(map(on_disk, self._state_keys(hit))):
            self._checkpoints.append(hit)

    def after(self, computed: int) -> list[Key]:
        """The keys that are due, now that this many tokens are computed."""
        new = range(self._reached + 1, min(computed // BLOCK_TOKENS, self._last_boundary) + 1)
        self._reached = max(self._reached, new.stop - 1)
        keys = self._plain_keys(new)
        if not self._state_tables:
            return keys
        junction = self._own.marks.junction // BLOCK_TOKENS
        turn = self._own.marks.turn // BLOCK_TOKENS
        for boundary in (junction, turn):
            if boundary in new:
                keys += self._add_checkpoint(boundary)
        # A rolling window has no snapshot at the turn, but one at the prompt's last boundary.
        if turn + 1 in new and turn not in self._checkpoints:
            keys += self._add_checkpoint(turn + 1)
        return keys

    def at_end(self) -> list[Key]:
        """The keys of all that the sequence has used, tails before heads, which is the order to evict them in."""
        last_checkpoint = max([self._hit, *self._checkpoints])
        if self._state_tables and self._reached >= last_checkpoint + _LONG_REPLY_BLOCKS:
            for boundary in (self._reached - 1, self._reached):  # a next turn may drop the last few tokens
                self._add_checkpoint(boundary)
        states = [key for boundary in sorted(self._checkpoints, reverse=True) for key in self._state_keys(boundary)]
        return states + self._plain_keys(range(min(self._reached, self._last_boundary), 0, -1))

    def _last_boundary_within(self, most_blocks: int) -> int:
        """How far a sequence can be kept in this many blocks, with one checkpoint."""
        checkpoint_blocks = sum(len(table.keys_at([b""], 1)) for table in self._state_tables)
        if self._plain_groups:
            return (most_blocks - checkpoint_blocks) // len(self._plain_groups)
        return sys.maxsize if most_blocks >= checkpoint_blocks else 0

    def _plain_keys(self, boundaries: Iterable[int]) -> list[Key]:
        return [(group, self._own.hashes[boundary - 1]) for boundary in boundaries for group in self._plain_groups]

    def _state_keys(self, boundary: int) -> list[Key]:
        return [key for table in self._state_tables for key in table.keys_at(self._own.hashes, boundary)]

    def _add_checkpoint(self, boundary: int) -> list[Key]:
        """Makes this boundary a checkpoint if every group could resume there, and returns the keys that this adds."""
        needed = (key for table in self._own.groups for key in table.keys_at(self._own.hashes, boundary))
        if boundary in self._checkpoints or not all(key in self._known for key in needed):
            return []
        self._checkpoints.append(boundary)
        return self._state_keys(boundary)
