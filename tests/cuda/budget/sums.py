"""Checks in the compiled code that the order of sums does not depend on the number of rows.

python -m tests.cuda.budget.sums 90
"""

import re
import sys
from functools import cache, partial

import torch

from engine.kernels.interface import Norm, Routing
from tests.cuda.budget.dots import shape_of, split_lengths
from tests.cuda.budget.machine_code import read_machine_code
from tests.cuda.budget.mixers import QWEN3, QWEN3_5, mixer_launches
from tests.cuda.budget.products import SHAPE, random_matrix
from tests.cuda.budget.reductions import reduction_trees
from tests.cuda.budget.torch_launches import TorchLaunches
from tests.cuda.compiled import host_backend, recording

ROWS = (1, 2, 16, 17, 32, 33, 64, 65, 200, 1000, 2048)
# torch and cuBLAS choose how to sum by a tensor's size.
_TORCH_SUMS = re.compile(r"mm|sum|mean|softmax|norm|var")


def _product(capability):
    """The matrix after attention."""
    linear = host_backend(capability).linear(random_matrix("Q4_K", SHAPE))
    return lambda rows: linear(torch.zeros(rows, SHAPE[1], dtype=torch.bfloat16))


def _experts(capability):
    """The norm, the router and the experts of Qwen3-30B-A3B. One expert stands for all."""
    backend = host_backend(capability)
    norm = Norm(torch.ones(2048), 1e-6)
    router = backend.linear(torch.zeros(128, 2048))
    up = backend.linear(random_matrix("Q4_K", (1536, 2048)), gate="silu")
    down = backend.linear(random_matrix("Q4_K", (2048, 768)))
    experts = backend.experts([(up, down)] * 128, Routing(experts=128, chosen=8), bias=None)

    def run(rows):
        residual = torch.zeros(rows, 2048)
        x = backend.norm(residual, norm)
        experts(x, router(x), add_to=residual)

    return run


def _matrix_orders(build, capability):
    """Returns the order of the sums for each number of rows."""
    orders = {}
    with recording(capability) as launches:
        run = build(capability)
        for rows in ROWS:
            launches.clear()
            by_torch = []
            with TorchLaunches(by_torch.append):
                run(rows)
            orders[rows] = _order(launches, with_splits=True)
            orders[rows]["sums by torch"] = [name for name in by_torch if _TORCH_SUMS.search(name)]
    return orders


def _parts_orders(capability):
    """Few rows take a matrix's parts in one launch. More take each alone, as `_product` does in every tile."""
    matrices = [random_matrix(name, SHAPE) for name in ("Q6_K", "Q4_K")]
    x = torch.zeros(1, SHAPE[1], dtype=torch.bfloat16)
    with recording(capability) as launches:
        backend = host_backend(capability)
        for weight in (matrices, *matrices):
            backend.linear(weight)(x)
    together, *apart = launches

    def merged(order):
        return {name: sorted({each for own in found for each in own}) for name, found in order.items()}

    return {1: merged(_order([together], with_splits=True)), 17: merged(_order(apart, with_splits=True))}


def _attention_orders(mixer, capability):
    """Where attention's splits lie is data, so test_attention.py checks that. Here are the tiles within a split."""
    return {rows: _order(mixer_launches(mixer, capability, rows), with_splits=False) for rows in ROWS[:-2]}


def _order(launches, with_splits):
    """Returns all that decides the order of these launches' sums, by its name."""
    order = {"kinds of MMA": [], "inputs side by side in a thread": [], "splits": [], "reduction trees": []}
    for launch in launches:
        compiled, kinds = _compiled(launch)
        code = compiled.asm["ttgir"]
        if trees := reduction_trees(code):
            order["reduction trees"].append((launch.name, trees))
        if "tt.dot " in compiled.asm["ttir"]:
            order["kinds of MMA"].append(kinds)
            # An MMA sums 16 inputs at once, and this width decides which 16.
            order["inputs side by side in a thread"].append(sorted(set(re.findall(r"kWidth = (\d+)", code))))
            order["splits"].append(split_lengths(launch, compiled) if with_splits else _dot_inputs(compiled))
    return order


@cache
def _compiled(launch):
    """Returns the compiled kernel and its kinds of MMA, without a wgmma's number of independent columns."""
    compiled = launch.compile()
    return compiled, sorted({re.sub(r"x\d+x", "xNx", kind) for kind in read_machine_code(compiled).mma_kinds})


def _dot_inputs(compiled):
    return [shape_of(left)[-1] for left in re.findall(r"tt\.dot .*? : tensor<([^>]*)>", compiled.asm["ttir"])]


CASES = {
    "a product": partial(_matrix_orders, _product),
    "a product in two formats": _parts_orders,
    "experts": partial(_matrix_orders, _experts),
    "attention with heads of 128": partial(_attention_orders, QWEN3),
    "attention with heads of 256": partial(_attention_orders, QWEN3_5),
}


def order_faults(case, capability):
    """Returns a sentence for each thing that makes a row's sums depend on the number of rows."""
    orders = CASES[case](capability)
    assert orders[1]["kinds of MMA"], f"{case} launched no kernel with a dot"
    faults = []
    for name, alone in orders[1].items():
        if rows := next((rows for rows, order in orders.items() if order[name] != alone), None):
            faults.append(
                f"{case} on sm_{capability}: the {name} are {alone} for 1 row and {orders[rows][name]} for {rows}"
            )
    if by_torch := sorted({name for order in orders.values() for name in order.get("sums by torch", ())}):
        faults.append(f"{case}: sums are left to {', '.join(by_torch)}")
    return faults


if __name__ == "__main__":
    found = [fault for case in CASES for fault in order_faults(case, int(sys.argv[1]))]
    print("\n".join(found) or "No sum depends on the number of rows.")
