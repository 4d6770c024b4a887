"""Groups a model's layers so that blocks of one size serve them all.

A layer, here, keeps one kind of thing. A model's layer that keeps several is listed once for each.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

BLOCK_TOKENS = 32
_ALIGNMENT = 64  # a cache line
_FAIR_PADDING = 0.05
_SHORT_TOKENS = 4096


def blocks_for(tokens: int) -> int:
    """The blocks that this many tokens reach into."""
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
        """The tokens that a block spans. It ends on a group's boundary, and on one of the prefix index's."""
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
        """This kind with as many rows as fit in a layer's part of a block, and as the context has a use for."""
        fitting = room_bytes // _ALIGNMENT * _ALIGNMENT // self.layer_bytes
        return replace(self, stretch=self.stretch * min(fitting, self.blocks_for(context)))


@dataclass(frozen=True)
class LayerGroup:
    """Layers of one kind that share a block table, and so lie side by side in each of its blocks."""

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
    """The groups of a model's layers, and the one size of block that they all use."""

    groups: tuple[LayerGroup, ...]
    block_bytes: int
    step_tokens: int  # the longest chunk that a sequence gets in one step

    def layer(self, layer: int) -> tuple[LayerKind, LayerPlace]:
        """What this layer keeps, and where."""
        index, group = next((i, group) for i, group in enumerate(self.groups) if layer in group.layers)
        return group.kind, LayerPlace(index, group.layers.index(layer) * aligned_bytes(group.kind))

    def only(self, layers: range) -> "CacheLayout":
        """The layout of a stage that has these layers: the same groups and tables, in blocks just large enough."""
        groups = tuple(
            LayerGroup(group.kind, tuple(layer for layer in group.layers if layer in layers)) for group in self.groups
        )
        needed = max(-(-len(group.layers) * aligned_bytes(group.kind) // _spanned(group.kind)) for group in groups)
        return CacheLayout(groups, _round_up(max(needed, 1)), self.step_tokens)

    def interleaved(self) -> "CacheLayout":
        """The same groups, with the layers of each kind dealt out to them in turns.

        A stage's blocks must hold its largest part of any group, so they are smallest when it has a like part of all.
        """
        dealt: list[list[int]] = [[] for _ in self.groups]
        for kind in dict.fromkeys(group.kind for group in self.groups):
            alike = {index: group.layers for index, group in enumerate(self.groups) if group.kind == kind}
            layers = sorted(layer for members in alike.values() for layer in members)
            # Each group's turns are spread evenly from 0 to 1, however many layers it has.
            turns = [((i + 0.5) / len(members), index) for index, members in alike.items() for i in range(len(members))]
            for layer, (_, index) in zip(layers, sorted(turns), strict=True):
                dealt[index].append(layer)
        groups = tuple(LayerGroup(group.kind, tuple(own)) for group, own in zip(self.groups, dealt, strict=True))
        return replace(self, groups=groups)

    def peak_blocks(self, tokens: int) -> int:
        """The most blocks that one sequence of this length holds at a time, in all groups."""
        return sum(group.kind.peak_blocks(tokens, self.step_tokens) for group in self.groups)

    @property
    def least_blocks(self) -> int:
        """The smallest pool that can serve anything."""
        return self.peak_blocks(BLOCK_TOKENS)

    def longest_sequence(self, blocks: int, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can reach in a pool of this size."""
        return bisect_right(range(1, limit + 1), blocks, key=self.peak_blocks)

    def padding_bytes(self, group: LayerGroup) -> int:
        """What each of the group's blocks leaves unused, on average."""
        return self.block_bytes - len(group.layers) * group.kind.layer_bytes // _spanned(group.kind)

    @property
    def state_blocks(self) -> int:
        """The blocks that the recurrent state of one sequence takes."""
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
    smallest = max(map(aligned_bytes, whole), default=0)
    sizes = {count * aligned_bytes(kind) for kind in whole for count in range(1, len(layers[kind]) + 1)}
    if not sizes:
        sizes = set(map(aligned_bytes, layers))

    lengths = [context]  # of the sequences in which the padding is judged
    if any(isinstance(kind, CompressedKind) for kind in layers):
        # Compressed rows fill a block of any size, so in a long sequence they hide what all else wastes in a short one.
        lengths.append(min(context, _SHORT_TOKENS))
    if any(isinstance(kind, RecurrentKind) for kind in layers):
        lengths.append(BLOCK_TOKENS)  # a long sequence's keys would hide a state's padding

    def badness(layout: CacheLayout) -> tuple[float, int]:
        return max(_FAIR_PADDING, *map(layout.padding_share, lengths)), len(layout.groups)

    sizes_that_fit = [size for size in sorted(sizes) if size >= smallest]
    return min((CacheLayout(_groups(layers, size, context), size, step_tokens) for size in sizes_that_fit), key=badness)


def _groups(layers: dict[LayerKind, list[int]], block_bytes: int, context: int) -> tuple[LayerGroup, ...]:
    """Puts the layers of each kind into as few groups as blocks of this size allow."""
    groups = []
    for kind, members in layers.items():
        if isinstance(kind, RecurrentKind):
            blocks = -(-len(members) * aligned_bytes(kind) // block_bytes)
            groups.append(LayerGroup(replace(kind, blocks=blocks), tuple(members)))
            continue
        room = block_bytes // aligned_bytes(kind)
        for first in range(0, len(members), room):
            own = tuple(members[first : first + room])
            fitted = kind.stretched(block_bytes // len(own), context) if isinstance(kind, CompressedKind) else kind
            groups.append(LayerGroup(fitted, own))
    return tuple(groups)


def _spanned(kind: LayerKind) -> int:
    """The blocks across which a group of this kind lays its layers."""
    return kind.blocks if isinstance(kind, RecurrentKind) else 1


def aligned_bytes(kind: LayerKind) -> int:
    """One layer's part of a block, with the padding that lets the next begin on a cache line."""
    return _round_up(kind.layer_bytes)


def _round_up(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
