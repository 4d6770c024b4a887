"""What was found when a GPU was looked for."""

import msgspec


class Gpu(msgspec.Struct, frozen=True, tag=True):
    name: str
    multiprocessors: int
    free_bytes: int  # before anything is loaded
    interpreted: bool = False  # the host stands in for it, under Triton's interpreter
    profiled_free_bytes: int | None = None  # with the weights, the reserve, the graphs and the widest step in memory
    total_bytes: int | None = None  # None under the interpreter


class NoGpu(msgspec.Struct, frozen=True, tag=True):
    reason: str
    present: bool = True  # there is one, but it cannot be used
