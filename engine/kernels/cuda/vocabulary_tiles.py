"""How the kernels that draw and score share a row of logits out over the card.

A row is cut into at most `TILES` tiles. A first kernel summarizes every tile, with many programs. A second, with one
program for the row, works from the summaries, and goes back only to the tiles that can still matter. The cut follows
from the row's length alone, so the batch has no part in a result, and no length needs a kernel of its own.
"""

import triton
import triton.language as tl

TILES = tl.constexpr(1024)
PIECE = tl.constexpr(256)  # tokens of a tile that are read at a time. Up to 262,144 tokens, that is the whole tile.
SUMMARIZED = tl.constexpr(8)  # tiles, by one program
NO_TOKEN = tl.constexpr(0x7FFFFFFF)


def tile_width(tokens: int) -> int:
    """Returns how many tokens a tile has, in a row of this many."""
    return int(PIECE.value * -(-tokens // (PIECE.value * TILES.value)))


def summary_programs(tokens: int) -> int:
    """Returns how many programs summarize a row of this many tokens."""
    return -(-tokens // (tile_width(tokens) * int(SUMMARIZED.value)))


@triton.jit
def read_piece(row, length, tiles, width, first):
    """Returns the tokens and the logits of a piece of each tile, from its token `first` on. -inf follows the row."""
    tokens = tiles[:, None] * width + first + tl.arange(0, PIECE)[None, :]
    return tokens, tl.load(row + tokens, mask=tokens < length, other=-float("inf"))


@triton.jit
def to_ordered(values):
    """Returns integers that are in the order of the floats, with neighbours for neighbours."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_ordered(ordered):
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
