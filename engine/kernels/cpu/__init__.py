"""The back end of native CPU kernels. The arithmetic is in native/."""

from engine.kernels.abilities import EVERY_KIND, Abilities
from engine.kernels.cpu.workspace import reserve_bytes

ABILITIES = Abilities(
    kinds=EVERY_KIND,
    quantizes=True,
    reserve_bytes=reserve_bytes,
    keeps_quantized=True,
)
