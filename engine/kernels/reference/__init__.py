"""The kernels in plain torch: the tests' oracle, and the last resort where the native ones were not built."""

from engine.kernels.abilities import EVERY_KIND, Abilities

ABILITIES = Abilities(
    kinds=EVERY_KIND,
    quantizes=False,
    reserve_bytes=lambda *_: 0,
)
