"""The back end of native CPU kernels. The arithmetic is in native/. This file needs no torch."""

from engine.kernels.abilities import EVERY_KIND, Abilities

SLOTS_PER_LANE = 32


def slot_floats(heads: int, kv_heads: int, head_size: int) -> int:
    """Returns the size of one split's result for a KV head's query heads: the sums, their maximum and mass."""
    return heads // kv_heads * (head_size + 2)


def reserve_bytes(lanes: int, heads: int, kv_heads: int, head_size: int) -> int:
    """Returns the size of split attention's workspace, which is the cache budget's reserve.

    Its slots are reused in waves, so it depends on neither the batch nor the context.
    """
    return lanes * SLOTS_PER_LANE * slot_floats(heads, kv_heads, head_size) * 4


ABILITIES = Abilities(
    kinds=EVERY_KIND,
    quantizes=True,
    reserve_bytes=reserve_bytes,
    keeps_quantized=True,
)
