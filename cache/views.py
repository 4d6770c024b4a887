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


class Kept(NamedTuple):
    """Blocks in which a step leaves the recurrent state as it is at `position`."""

    position: int
    blocks: tuple[int, ...]


class RecurrentState(NamedTuple):
    """A recurrent state before a step that starts at `start`. It stands at `base`, in the first of `kept`."""

    start: int
    base: int
    kept: tuple[Kept, ...]  # its own, and then any snapshots

    def base_at(self, position: int) -> int:
        """Once the step has come to `position`: a draft model goes on token by token."""
        return self.base if position < self.kept[0].position else self.kept[0].position


TableView = BlockList | RollingState | RecurrentState
