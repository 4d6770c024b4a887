"""The back end of native CPU kernels. The arithmetic is in native/."""

from engine.kernels.abilities import Abilities
from engine.kernels.cpu.workspace import reserve_bytes

ABILITIES = Abilities(
    kinds=frozenset({"attention", "convolution layers", "compressed attention", "dense MLPs"}),
    quantizes=True,
    reserve_bytes=reserve_bytes,
    keeps_quantized=True,
)
