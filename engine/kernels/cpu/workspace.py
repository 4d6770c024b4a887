"""The workspace of split attention, which is the cache budget's reserve. Needs no torch."""

SLOTS_PER_LANE = 32


def slot_floats(heads: int, kv_heads: int, head_size: int) -> int:
    """A slot holds one split's result for the query heads of one KV head: the sums, their maximum and their mass."""
    return heads // kv_heads * (head_size + 2)


def reserve_bytes(lanes: int, heads: int, kv_heads: int, head_size: int) -> int:
    """Slots are reused in waves, so this depends on neither the batch nor the context."""
    return lanes * SLOTS_PER_LANE * slot_floats(heads, kv_heads, head_size) * 4
