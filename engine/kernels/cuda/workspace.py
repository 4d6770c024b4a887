"""The workspace of split attention on a GPU, which is the cache budget's reserve. Needs no torch.

It begins with counters: one of finished items, and one for each tile that several programs share. Then come the slots.
A slot holds one program's result for a wide tile of query rows, or as many results of fewer rows as fit.
"""

SLOTS_PER_MULTIPROCESSOR = 3  # the most programs of attention that one runs at a time
NARROW_TILE, WIDE_TILE = 16, 64  # query rows: the least that tensor cores take, and a Hopper warp group's


def counters(multiprocessors: int) -> int:
    """Returns the number of counters, padded so that the slots after them are aligned.

    Only a tile with more than a program's share of the keys is shared, so there are fewer such tiles than programs.
    """
    return -(-multiprocessors * SLOTS_PER_MULTIPROCESSOR // 32) * 32


def row_floats(head_size: int) -> int:
    """Returns the size of one query row's result: its weighted sums, its peak score and its mass."""
    return head_size + 2


def reserve_bytes(multiprocessors: int, heads: int, kv_heads: int, head_size: int) -> int:
    """Returns the size of the workspace.

    Splits that find no slot are merged by the program that computes them, so it depends on neither the batch nor the
    context. Tokens and grouped heads share a tile's rows, so the counts of heads do not change it either.
    """
    slots = multiprocessors * SLOTS_PER_MULTIPROCESSOR
    return 4 * (counters(multiprocessors) + slots * WIDE_TILE * row_floats(head_size))
