"""The kernels in plain torch: the tests' oracle, and the last resort where the native ones were not built."""

from engine.kernels.abilities import Abilities

ABILITIES = Abilities(
    kinds=frozenset({"attention", "convolution layers", "compressed attention", "dense MLPs"}),
    quantizes=False,
    reserve_bytes=lambda *_: 0,
)
