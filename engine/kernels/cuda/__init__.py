"""The back end for NVIDIA GPUs. Only `workspace` and `card` can be imported without Triton."""

from engine.kernels.abilities import Abilities
from engine.kernels.cuda.workspace import reserve_bytes

ABILITIES = Abilities(
    kinds=frozenset({"attention", "dense MLPs", "experts"}), quantizes=False, reserve_bytes=reserve_bytes
)
