"""Each kernel at 1, 16, 32 and 512 rows, as shares of the card's bandwidth and peak, beside torch's own.

python -m benchmarks.gpu.kernels [WORD ...] [--sizes small] [--untimed] [--processes N]
"""

import argparse
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.gpu.cases import Cases, Figures, run_cases
from benchmarks.gpu.kernel_cases import (
    MOST_DECODES,
    PUBLISHED,
    SMALL,
    TINY,
    AnyCall,
    CachedCall,
    Call,
    Calls,
    Sizes,
    WaitingCall,
    kernels,
)
from benchmarks.gpu.timing import Meter, Work, clock_seconds, open_card
from benchmarks.random_checkpoint import RandomMatrices
from engine.kernels.batch import Batch
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.capture import capture_for
from engine.kernels.cuda.workspace import reserve_bytes
from engine.kernels.interface import MAX_LATENT_SIZE

SIZES = {"published": PUBLISHED, "small": SMALL, "tiny": TINY}
_CASE_SECONDS = 20  # for a timed one, which may have to compile its kernels


class Bench(NamedTuple):
    """What a process keeps for all its cases."""

    meter: Meter
    matrices: RandomMatrices


def prepare(sizes: Sizes) -> Bench:
    card = open_card(tiny=sizes is TINY)
    return Bench(Meter(card), RandomMatrices(pinned=not card.interpreted))


def cases(sizes: Sizes, timed: bool) -> Cases[Bench]:
    """Each kernel at each number of rows."""
    return {
        f"{name}, {rows} {'row' if rows == 1 else 'rows'}": partial(
            _measure, make=make, sizes=sizes, rows=rows, timed=timed
        )
        for name, make in kernels(sizes, with_peers=timed).items()
        for rows in sizes.rows
    }


@torch.inference_mode()
def _measure(bench: Bench, make: Callable[[Calls], AnyCall], sizes: Sizes, rows: int, timed: bool) -> Figures:
    meter = bench.meter
    card = meter.card
    torch.manual_seed(0)
    reserve = reserve_bytes(card.multiprocessors, 1, 1, MAX_LATENT_SIZE)
    dtype = getattr(torch, sizes.dtype)
    backend = CudaBackend(card, reserve, MOST_DECODES, graphs=timed, dtype=dtype, exact=True)  # so never cuBLAS
    call = make(Calls(backend, bench.matrices, sizes, rows))
    result = call.run(call.batch, call.inputs) if isinstance(call, CachedCall) else call.run()
    card.wait()
    if isinstance(result, torch.Tensor) and not (result.isfinite().all() and result.any()):
        raise ArithmeticError("its result is not finite, or is all zeros")
    if not timed:
        return {}
    if isinstance(call, WaitingCall):
        seconds = clock_seconds(card, call.run, rounds=1 if card.interpreted else 9)
        return {"us": seconds * 1e6} | meter.shares(seconds, call.moved_bytes, operations=0)
    seconds = meter.cold_seconds(partial(_recorded, meter, backend, call))
    return {"us": seconds * 1e6} | meter.shares(seconds, call.moved_bytes, call.operations)


def _recorded(meter: Meter, backend: CudaBackend, call: Call | CachedCall, flushes: int, calls: int) -> Work:
    """What `Meter.cold_seconds` replays."""

    def series(run: Work) -> None:
        for number in range(flushes):
            meter.flush()
            if number < calls:
                run()

    if isinstance(call, Call):
        return capture_for(meter.card)(partial(series, call.run))

    def layers(batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        series(partial(call.run, batch, inputs))
        return inputs[0]

    return partial(backend.replayed(layers), call.batch, call.inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="runs only the cases whose names have one of these")
    parser.add_argument("--sizes", choices=SIZES, default="published")
    parser.add_argument("--untimed", action="store_true", help="runs each of our kernels once, without a graph")
    parser.add_argument("--processes", type=int, default=1, help="that share the cases, with --untimed")
    args = parser.parse_args()
    if args.processes > 1 and not args.untimed:
        parser.error("--processes needs --untimed, since the processes share the GPU")
    sizes = SIZES[args.sizes]
    every = cases(sizes, timed=not args.untimed)
    chosen = {name: case for name, case in every.items() if any(word in name for word in args.words or [""])}
    if not chosen:
        parser.error(f"no case has any of those words; the cases are: {'; '.join(every)}")
    case_seconds = math.inf if args.untimed else _CASE_SECONDS
    sys.exit(0 if run_cases(partial(prepare, sizes), chosen, case_seconds, args.processes) else 1)


if __name__ == "__main__":
    main()
