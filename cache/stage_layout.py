"""Groups the layers of a model that is cut into stages, each of which stores its own part of every block.

A stage's part must hold its largest share of any group. So the parts are smallest where each stage's layers of a kind
are dealt out evenly to that kind's groups, and where there are enough groups for the stage that has most.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cache.layout import BLOCK_TOKENS, CacheLayout, LayerGroup, LayerKind, RecurrentKind, aligned_bytes, lay_out

_FAIR_GROWTH = 1.05
_SHORT_TOKENS = 4096
_MOST_SPLITS = 4  # of one kind's layers into groups that size the blocks. Smaller blocks cost the scheduler time.


def lay_out_stages(kinds: Sequence[LayerKind], runs: Sequence[range], context: int, step_tokens: int) -> CacheLayout:
    """Chooses the groups for a model whose layer i is of `kinds[i]`, and whose stages have these runs of layers.

    The result's blocks are those of all stages together, and `only` gives a stage's part.
    """
    whole = lay_out(kinds, context, step_tokens)
    if len(runs) == 1:
        return whole
    members = {kind: [[i for i in run if kinds[i] == kind] for run in runs] for kind in dict.fromkeys(kinds)}
    layouts = []
    for groups in (whole.interleaved().groups, *(_groups(members, sizes) for sizes in _part_sizes(members))):
        layout = replace(whole, groups=groups)
        layouts.append(replace(layout, block_bytes=sum(layout.only(run).block_bytes for run in runs)))
    # A long sequence's keys would hide what the other groups waste in a short one.
    lengths = [context, BLOCK_TOKENS if whole.state_blocks else min(context, _SHORT_TOKENS)]

    def badness(layout: CacheLayout) -> tuple[float, int]:
        """How much more a sequence takes than in one stage, and where that is fair, the number of groups."""
        growth = max(_sequence_bytes(layout, tokens) / _sequence_bytes(whole, tokens) for tokens in lengths)
        return max(_FAIR_GROWTH, growth), len(layout.groups)

    return min(layouts, key=badness)


def _sequence_bytes(layout: CacheLayout, tokens: int) -> int:
    return layout.peak_blocks(tokens) * layout.block_bytes


def _part_sizes(members: dict[LayerKind, list[list[int]]]) -> Iterator[list[int]]:
    """Yields sizes for the stages' parts of a block: those that one kind's layers would fill, in a few groups.

    `members` has each kind's layers, stage by stage. A stage that keeps only recurrent states gets a size of 0.
    """
    in_blocks = {kind: stages for kind, stages in members.items() if not isinstance(kind, RecurrentKind)}
    # Each part holds at least one of any of its stage's layers.
    least_of_kinds = [[aligned_bytes(kind) if own else 0 for own in stages] for kind, stages in in_blocks.items()]
    least = [max(sizes) for sizes in zip(*least_of_kinds, strict=True)]
    for kind, stages in in_blocks.items():
        for splits in range(1, _MOST_SPLITS + 1):
            filled = [-(-len(own) // splits) * aligned_bytes(kind) for own in stages]
            yield [max(sizes) for sizes in zip(filled, least, strict=True)]


def _groups(members: dict[LayerKind, list[list[int]]], sizes: list[int]) -> tuple[LayerGroup, ...]:
    """Puts the layers of each kind into as few groups as parts of these sizes allow."""
    groups = []
    for kind, stages in members.items():
        layer_bytes = aligned_bytes(kind)
        if isinstance(kind, RecurrentKind):
            layers = tuple(layer for own in stages for layer in own)
            needed = [-(-len(own) * layer_bytes // size) for own, size in zip(stages, sizes, strict=True) if size]
            blocks = max(*needed, -(-len(layers) * layer_bytes // sum(sizes)))
            groups.append(LayerGroup(replace(kind, blocks=blocks), layers))
            continue
        count = max(-(-len(own) // (size // layer_bytes)) for own, size in zip(stages, sizes, strict=True) if own)
        for turn in range(count):
            groups.append(LayerGroup(kind, tuple(layer for own in stages for layer in own[turn::count])))
    return tuple(groups)
