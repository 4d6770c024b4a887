"""What a step needs to know of a table, as plain values that no later scheduling changes."""

from typing import NamedTuple


class BlockList(NamedTuple):
    """`blocks[i]` is the sequence's block `first + i`."""

    first: int
    blocks: list[int]


class RollingState(NamedTuple):
    """A rolling window before a step that starts at `start`. It holds the positions from `base` up to `tokens`."""

    block: int
    width: int
    start: int
    tokens: int
    base: int
    snapshot: tuple[int, int] | None  # a block, and the position whose history the step leaves there

    def held_at(self, position: int) -> tuple[int, int]:
        """`tokens` and `base` once the step has come to `position`: a draft model writes it token by token."""
        return (self.tokens, self.base) if position == self.start else (position, max(self.base, position - self.width))


TableView = BlockList | RollingState
