"""What a back end can run. Each declares it in its package's __init__.py, which needs no torch."""

from collections.abc import Callable
from typing import NamedTuple


class Abilities(NamedTuple):
    kinds: frozenset[str]  # the labels of the mixers and the MLPs
    quantizes: bool  # whether it can quantize a matrix as it packs it
    reserve_bytes: Callable[[int, int, int, int], int]  # from its lanes, and a layer's heads, KV heads and head size
    quantized_formats: frozenset[str] = frozenset()  # of a `Weight` that it packs as it is. Others are widened.
