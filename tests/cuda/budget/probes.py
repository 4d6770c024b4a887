"""Small kernels whose counts are known, by which test_budget.py checks the counting. It prints what was counted."""

import json

import torch
import triton
import triton.language as tl

from tests.cuda.budget.dots import split_lengths
from tests.cuda.budget.products import count_loop
from tests.cuda.budget.reductions import reduction_trees
from tests.cuda.compiled import recording

_OUTPUTS = 128
_INPUTS = 4096


@triton.jit
def _product(
    x, matrix, out, own_inputs, tile: tl.constexpr, twice: tl.constexpr, unrolled: tl.constexpr, restart: tl.constexpr
):
    """Multiplies 16 rows by a `tile` of outputs, 64 inputs at a time. The sums begin anew every `restart` inputs."""
    outputs = tl.program_id(0) * tile + tl.arange(0, tile)
    rows = tl.arange(0, 16)
    sums = tl.zeros([tile, 16], tl.float32)
    earlier = sums
    first = tl.program_id(2) * own_inputs
    for at in tl.range(first, first + own_inputs, 64, loop_unroll_factor=unrolled):
        inputs = at + tl.arange(0, 64)
        weights = tl.load(matrix + outputs[:, None] * 4096 + inputs[None, :])
        own = tl.load(x + rows[None, :] * 4096 + inputs[:, None])
        sums = tl.dot(weights, own, sums)
        if twice:
            sums = tl.dot(weights, own + own, sums)
        if restart and (at + 64) % restart == 0:
            earlier += sums
            sums = tl.zeros([tile, 16], tl.float32)
    tl.store(out + outputs[:, None] * 16 + rows[None, :], earlier + sums)


@triton.jit
def _sum(x, out):
    values = tl.load(x + tl.arange(0, 1024))
    tl.store(out, tl.sum(values) + tl.max(values))


def _launch_product(capability=86, tile=64, twice=False, unrolled=1, splits=1, restart=0):
    halves = torch.empty(16, dtype=torch.float16)
    with recording(capability) as launches:
        grid = _OUTPUTS // tile, 1, splits
        _product[grid](halves, halves, torch.empty(16), _INPUTS // splits, tile, twice, unrolled, restart)
    return launches[0]


def _weights(**options):
    return count_loop(_launch_product(**options), _OUTPUTS * _INPUTS).weights


def _splits(**options):
    launch = _launch_product(**options)
    return split_lengths(launch, launch.compile())


def _trees(warps):
    with recording(86) as launches:
        _sum[(1,)](torch.empty(16), torch.empty(16), num_warps=warps)
    return reduction_trees(launches[0].compile().asm["ttgir"])


if __name__ == "__main__":
    counted = {
        "weights": {
            "plain": _weights(),
            "wgmma": _weights(capability=90),
            "split": _weights(splits=4),
            "unrolled": _weights(unrolled=2),
            "multiplied twice": _weights(twice=True),
            "repeated by warps": _weights(tile=16),
        },
        "splits": {"whole": _splits(), "by programs": _splits(splits=4), "in the loop": _splits(restart=1024)},
        "trees": {"one warp": _trees(1), "four warps": _trees(4)},
    }
    print(json.dumps(counted))
