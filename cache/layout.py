"""Groups a model's layers so that blocks of one size serve them all.

A layer, here, keeps one kind of thing. A model's layer that keeps several is listed once for each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

BLOCK_TOKENS = 32
_ALIGNMENT = 64  # a cache line
_FAIR_PADDING = 0.05
_SHORT_TOKENS = 4096


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class LayerKind(Protocol):
    """What one layer keeps for a sequence. Layers of equal kinds can share a block table."""

    @property
    def name(self) -> str: ...

    @property
    def layer_bytes(self) -> int:
        """One layer's part of a block."""

    def peak_blocks(self, tokens: int, step_tokens: int) -> int:
        """The most blocks that a sequence holds on its way to `tokens`, at most `step_tokens` at a time."""


@dataclass(frozen=True)
class AttentionKind:
    """Keys and values of every token, or of the last `window`."""

    token_bytes: int
    window: int | None = None

    @property
    def name(self) -> str:
        return "full attention" if self.window is None else f"sliding attention over {self.window} tokens"

    @property
    def layer_bytes(self) -> int:
        return BLOCK_TOKENS * self.token_bytes

    def peak_blocks(self, tokens: int, step_tokens: int) -> int:
        if self.window is None:
            return blocks_for(tokens)
        # What a step reads and writes may begin at a block's last position.
        return blocks_for(min(tokens, BLOCK_TOKENS - 1 + self.window - 1 + step_tokens))

    def oldest_block(self, position: int) -> int:
        """The first block that the token at this position reads."""
        return 0 if self.window is None else max(0, position - self.window + 1) // BLOCK_TOKENS


@dataclass(frozen=True)
class RollingKind:
    """The last few raw inputs: the `history` that the layer reads, and room to take back `rollback` drafts."""

    row_bytes: int
    history: int
    rollback: int

    @property
    def width(self) -> int:
        return max(1, self.history + self.rollback)

    @property
    def name(self) -> str:
        return f"rolling window of {self.width} tokens"

    @property
    def layer_bytes(self) -> int:
        return self.width * self.row_bytes

    def peak_blocks(self, tokens: int, step_tokens: int) -> int:
        return 1


@dataclass(frozen=True)
class RecurrentKind:
    """A state of one size however long the sequence is, from which `rollback` drafts can be taken back.

    All layers of a kind form one group, and lie end to end across its `blocks`.
    """

    layer_bytes: int
    rollback: int
    blocks: int = 1

    @property
    def name(self) -> str:
        return "recurrent state"

    def peak_blocks(self, tokens: int, step_tokens: int) -> int:
        return self.blocks


@dataclass(frozen=True)
class CompressedKind:
    """One row for each finished group of `rate` tokens. Rows are few, so a block spans more tokens than others do."""

    row_bytes: int
    rate: int
    stretch: int = 1

    @property
    def block_tokens(self) -> int:
        """It ends on a group's boundary, and on one of the prefix index's."""
        return self.stretch * math.lcm(BLOCK_TOKENS, self.rate)

    @property
    def block_rows(self) -> int:
        return self.block_tokens // self.rate

    @property
    def name(self) -> str:
        return f"a compressed row for every {self.rate} tokens, {self.block_tokens:,} tokens in a block"

    @property
    def layer_bytes(self) -> int:
        return self.block_rows * self.row_bytes

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def peak_blocks(self, tokens: int, step_tokens: int) -> int:
        return self.blocks_for(tokens)

    def stretched(self, room_bytes: int, context: int) -> "CompressedKind":
        """With as many rows as fit in a layer's part of a block, and as the context has a use for."""
        fitting = room_bytes // _ALIGNMENT * _ALIGNMENT // self.layer_bytes
        return replace(self, stretch=self.stretch * min(fitting, self.blocks_for(context)))


@dataclass(frozen=True)
class LayerGroup:
    kind: LayerKind
    layers: tuple[int, ...]


@dataclass(frozen=True)
class LayerPlace:
    """Where a layer's data lies: in the blocks of this group's table, at this byte.

    A recurrent group's blocks count as one run of bytes.
    """

    group: int
    offset: int


Places = list[tuple[LayerKind, LayerPlace]]  # what one model keeps in the cache and where, layer by layer


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[LayerGroup, ...]
    block_bytes: int
    step_tokens: int  # the widest window that a sequence gets in one step

    def layer(self, layer: int) -> tuple[LayerKind, LayerPlace]:
        index, group = next((i, group) for i, group in enumerate(self.groups) if layer in group.layers)
        return group.kind, LayerPlace(index, group.layers.index(layer) * _aligned(group.kind))

    def peak_blocks(self, tokens: int) -> int:
        """The most blocks that one sequence of this length holds at a time, in all groups."""
        return sum(group.kind.peak_blocks(tokens, self.step_tokens) for group in self.groups)

    @property
    def least_blocks(self) -> int:
        """The smallest pool that can serve anything."""
        return self.peak_blocks(BLOCK_TOKENS)

    def longest_sequence(self, blocks: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can reach in a pool of this size."""
        low, high = 0, limit
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.peak_blocks(middle) <= blocks else (low, middle - 1)
        return low

    def padding_bytes(self, group: LayerGroup) -> int:
        """What each of the group's blocks leaves unused, on average."""
        blocks = group.kind.blocks if isinstance(group.kind, RecurrentKind) else 1
        return self.block_bytes - len(group.layers) * group.kind.layer_bytes // blocks

    @property
    def state_blocks(self) -> int:
        """What the recurrent state of one sequence takes."""
        return sum(group.kind.blocks for group in self.groups if isinstance(group.kind, RecurrentKind))

    @property
    def state_bytes(self) -> int:
        return self.state_blocks * self.block_bytes

    def padding_share(self, tokens: int) -> float:
        """The unused share of all that a sequence of this length holds."""
        unused = sum(g.kind.peak_blocks(tokens, self.step_tokens) * self.padding_bytes(g) for g in self.groups)
        return unused / (self.peak_blocks(tokens) * self.block_bytes)


def lay_out(kinds: Sequence[LayerKind], context: int, step_tokens: int) -> CacheLayout:
    """Chooses the block size for a model whose layer i is of `kinds[i]`.

    Each group costs the scheduler time in every step, so this takes the fewest groups whose padding is fair, and
    the least padding when no choice is.
    """
    layers = {kind: [i for i, other in enumerate(kinds) if other == kind] for kind in dict.fromkeys(kinds)}
    whole = [kind for kind in layers if not isinstance(kind, RecurrentKind)]  # a block holds whole layers of these
    smallest = max(map(_aligned, whole), default=0)
    sizes = {count * _aligned(kind) for kind in whole for count in range(1, len(layers[kind]) + 1)}
    sizes = sizes or set(map(_aligned, layers))

    def grouped(block_bytes: int) -> CacheLayout:
        groups = []
        for kind, members in layers.items():
            if isinstance(kind, RecurrentKind):
                blocks = -(-len(members) * _aligned(kind) // block_bytes)
                groups.append(LayerGroup(replace(kind, blocks=blocks), tuple(members)))
                continue
            room = block_bytes // _aligned(kind)
            for i in range(0, len(members), room):
                own = tuple(members[i : i + room])
                fitted = kind.stretched(block_bytes // len(own), context) if isinstance(kind, CompressedKind) else kind
                groups.append(LayerGroup(fitted, own))
        return CacheLayout(tuple(groups), block_bytes, step_tokens)

    # Compressed rows fill a block of any size, so in a long sequence they hide what all else wastes in a short one.
    stretching = any(isinstance(kind, CompressedKind) for kind in layers)
    lengths = [context, min(context, _SHORT_TOKENS)] if stretching else [context]
    lengths += [BLOCK_TOKENS] * (len(whole) < len(layers))  # a long sequence's keys would hide a state's padding
    return min(
        (grouped(size) for size in sorted(sizes) if size >= smallest),
        key=lambda layout: (max(_FAIR_PADDING, *map(layout.padding_share, lengths)), len(layout.groups)),
    )


def _aligned(kind: LayerKind) -> int:
    return -(-kind.layer_bytes // _ALIGNMENT) * _ALIGNMENT
