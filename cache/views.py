"""What a step needs to know of a table, as plain values that no later scheduling changes."""

from typing import NamedTuple


class BlockList(NamedTuple):
    """The blocks of a sequence's keys and values, or of its compressed rows. `blocks[i]` is its block `first + i`."""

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
        if position == self.start:
            return self.tokens, self.base
        return position, max(self.base, position - self.width)


class KeptState(NamedTuple):
    """Blocks in which a step leaves the recurrent state as it is at `position`."""

    position: int
    blocks: tuple[int, ...]


class RecurrentState(NamedTuple):
    """A recurrent state before a step that starts at `start`. It stands at `base`, in the first of `kept`."""

    start: int
    base: int
    kept: tuple[KeptState, ...]  # its own, and then any snapshots

    def base_at(self, position: int) -> int:
        """Where the state stands once the step has come to `position`: a draft model goes on token by token."""
        return self.base if position < self.kept[0].position else self.kept[0].position


TableView = BlockList | RollingState | RecurrentState
