"""Counts the instructions for each weight in the main loop of a decode's product.

python -m tests.cuda.budget.products Q4_K 90 [--rows 1] [--shape 4096 4096] [--dtype bfloat16] [--sass FILE]
"""

import argparse
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from engine.models.checkpoints.gguf.formats import FORMATS as GGUF_FORMATS
from engine.models.checkpoints.quantization import awq, gptq
from tests.cuda.budget.dots import tensor_products
from tests.cuda.budget.machine_code import MachineCode, histogram, read_machine_code
from tests.cuda.compiled import host_backend, recording
from tests.cuda.random_inputs import random_quantized

SHAPE = (4096, 4096)  # the outputs and inputs of the matrix after attention, in Llama-3-8B and Qwen3-8B
_LANES = 32
_FEWEST_ROWS = 8  # that an MMA takes


def _format_of(scheme):
    encoding = scheme.rules[-1].encoding
    return encoding.format(encoding.scale, encoding.symmetric)


FORMATS = GGUF_FORMATS | {
    "AWQ": _format_of(awq.scheme({"bits": 4, "group_size": 128})),
    "GPTQ": _format_of(gptq.scheme({"bits": 4, "group_size": 128})),
}


@dataclass(frozen=True, kw_only=True)
class LoopCount:
    """The main loop of one kernel."""

    code: MachineCode
    weights: float  # that a thread takes in one turn of the loop
    shared_bytes: int
    grid: tuple[int, int, int]
    warps: int

    @property
    def per_weight(self):
        return len(self.code.main_loop) / self.weights

    @property
    def barriers(self):
        return histogram(self.code.main_loop)["BAR"]


@cache
def random_matrix(name, shape):
    return random_quantized(FORMATS[name], *shape)


def product_launches(name, capability, rows=1, shape=SHAPE, dtype=torch.bfloat16):
    with recording(capability) as launches:
        linear = host_backend(capability, dtype).linear(random_matrix(name, shape))
        launches.clear()  # of packing
        linear(torch.zeros(rows, shape[1], dtype=dtype))
    return launches


def count_product(name, capability, rows=1, shape=SHAPE, dtype=torch.bfloat16):
    """Counts the kernel that multiplies so many rows by a matrix in this format."""
    launches = product_launches(name, capability, rows, shape, dtype)
    [launch] = [launch for launch in launches if "tt.dot " in launch.compile().asm["ttir"]]
    return count_loop(launch, weights=shape[0] * shape[1])


def count_loop(launch, weights):
    """Counts the main loop of a launch that multiplies by so many weights in all.

    The launch as a whole gives the tensor cores' multiplications for each weight, so the MMAs in one turn of the loop
    say how many weights that takes. Padding, and MMAs that do anything else, therefore never count as weights.
    """
    compiled = launch.compile()
    code = read_machine_code(compiled)
    products_per_weight = tensor_products(launch, compiled) / weights
    assert products_per_weight >= _FEWEST_ROWS, "some weights are multiplied outside the tensor cores"
    return LoopCount(
        code=code,
        weights=sum(each.products for each in code.main_loop) / _LANES / products_per_weight,
        shared_bytes=compiled.metadata.shared,
        grid=launch.grid,
        warps=compiled.metadata.num_warps,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("capability", type=int)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--shape", type=int, nargs=2, default=SHAPE, metavar=("OUTPUTS", "INPUTS"))
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--sass", type=Path, help="a file for the main loop's instructions")
    asked = parser.parse_args()
    count = count_product(asked.format, asked.capability, asked.rows, tuple(asked.shape), getattr(torch, asked.dtype))
    code = count.code
    loop = code.main_loop
    print(f"{count.per_weight:.2f} instructions for each weight: {len(loop)} for {count.weights:g} in each thread")
    print(f"{code.registers} registers, {code.spilled_bytes} bytes spilled, {count.barriers} barriers in the loop")
    print(f"{len(code.instructions) - len(loop)} instructions outside the loop, {', '.join(sorted(code.mma_kinds))}")
    print(f"a grid of {count.grid}, {count.warps} warps, {count.shared_bytes} bytes of shared memory")
    print(", ".join(f"{name} {number}" for name, number in histogram(loop).most_common()))
    if asked.sass:
        asked.sass.write_text("".join(f"{each.address:04x} {each.opcode} {each.operands}\n" for each in loop))


if __name__ == "__main__":
    main()
