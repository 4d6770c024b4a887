"""The architectures that the kernels are compiled for, by compute capability, each with a card that has it."""

from typing import NamedTuple

KIB = 1024


class Architecture(NamedTuple):
    card: str
    multiprocessors: int
    shared_bytes: int  # of a multiprocessor. Each program takes 1 KiB more than it asks for.


ARCHITECTURES = {
    80: Architecture("A100", 108, 164 * KIB),
    86: Architecture("RTX 3090", 82, 100 * KIB),
    89: Architecture("RTX 4090", 128, 100 * KIB),
    90: Architecture("H100", 132, 228 * KIB),
    120: Architecture("RTX 5090", 170, 100 * KIB),
}
# Every variant of the kernels with an MMA is compiled for sm_86, which has the oldest instructions and the least shared
# memory, and for sm_90, which has MMAs of its own.
EVERY_VARIANT = (86, 90)
