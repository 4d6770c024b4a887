"""The workspace of split attention on a GPU, which is the cache budget's reserve. Needs no torch.

It begins with a counter for each slot. A slot holds one split's result for a tile of query rows: the rows' outputs,
then their log-sum-exps.
"""

SLOTS_PER_MULTIPROCESSOR = 3  # the most programs of attention that one runs at a time
NARROW_TILE, WIDE_TILE = 16, 64  # query rows: the least that tensor cores take, and a Hopper warp group's


def counters(multiprocessors: int) -> int:
    """Returns the number of counters, padded so that the slots after them are aligned."""
    return -(-multiprocessors * SLOTS_PER_MULTIPROCESSOR // 32) * 32


def slot_floats(tile_rows: int, head_size: int) -> int:
    return tile_rows * (head_size + 1)


def reserve_bytes(multiprocessors: int, heads: int, kv_heads: int, head_size: int) -> int:
    """Returns the size of the workspace.

    Rows are split only until the device is full, so it depends on neither the batch nor the context. Tokens and grouped
    heads share a tile's rows, so the counts of heads do not change it either.
    """
    slots = multiprocessors * SLOTS_PER_MULTIPROCESSOR
    return 4 * (counters(multiprocessors) + slots * slot_floats(WIDE_TILE, head_size))
