"""This machine's read bandwidth and peak arithmetic, and the speed that they allow on each standard workload.

python -m benchmarks.machine [MODEL]
"""

import argparse
import contextlib
import json
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from config.machine import default_threads
from server.commands.bench.workloads import STANDARD, Workload
from server.startup.hub import fetch_model

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Precision: bits for each weight of the layers (int4 has 16 more bits for every 32), and of the output head.
BITS = {"16-bit": (16.0, 16.0), "int8": (8.0, 8.0), "int4": (4.5, 8.0)}


@dataclass(frozen=True)
class Machine:
    """What the probe measures: the read bandwidth, and the peak arithmetic in each type."""

    read_gb_s: float
    float32_gflops: float
    bfloat16_gflops: float  # 0 without the instruction
    int8_gops: float
    int16_gops: float = 0.0  # 0 except on AVX2

    def __str__(self) -> str:
        bfloat16 = f", {self.bfloat16_gflops:.0f} in bfloat16" if self.bfloat16_gflops else ""
        arithmetic = f"{self.float32_gflops:.0f} GFLOP/s in float32{bfloat16}, {self.int8_gops:.0f} GOP/s in int8"
        int16 = f", {self.int16_gops:.0f} in int16" if self.int16_gops else ""
        return f"{self.read_gb_s:.1f} GB/s, {arithmetic}{int16}"


@dataclass(frozen=True)
class Shape:
    """The sizes of a model that decide its speed limit."""

    layer_weights: int  # in all the layers' matrices
    head_weights: int
    attention_width: int  # of the queries, summed over the layers

    @classmethod
    def of(cls, model: str) -> "Shape":
        """Reads the sizes of a dense model of Llama's build from its config."""
        config = json.loads((fetch_model(model, weights=False) / "config.json").read_bytes())
        hidden = config["hidden_size"]
        heads = config["num_attention_heads"]
        layers = config["num_hidden_layers"]
        head_size = config.get("head_dim") or hidden // heads
        queries = heads * head_size
        keys = config.get("num_key_value_heads", heads) * head_size
        layer = hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        return cls(
            layer_weights=layers * layer, head_weights=hidden * config["vocab_size"], attention_width=layers * queries
        )


def limit(machine: Machine, shape: Shape, precision: str, workload: Workload) -> float:
    """Tokens per second if only the slower of two things took time: the arithmetic, or reading the weights.

    Every step serves all the clients. Attention is in 16 bits at any precision, and reading its cache is free.
    """
    positions = outputs = pairs = 0.0
    for prompt, output in workload.lengths():
        computed = prompt + output - 1  # the last token is never fed back
        positions += computed
        outputs += output
        pairs += computed * (workload.shared_prefix + (computed + 1) / 2)  # of a query and a key
    narrow_rate = 1e9 * max(machine.float32_gflops, machine.bfloat16_gflops, machine.int16_gops)
    matrix_rate = narrow_rate if precision == "16-bit" else 1e9 * machine.int8_gops
    arithmetic = 2 * (positions * shape.layer_weights + outputs * shape.head_weights) / matrix_rate
    arithmetic += 4 * pairs * shape.attention_width / narrow_rate
    layer_bits, head_bits = BITS[precision]
    weight_bytes = (shape.layer_weights * layer_bits + shape.head_weights * head_bits) / 8
    reading = outputs / workload.clients * weight_bytes / (1e9 * machine.read_gb_s)
    return workload.counted_tokens() / max(arithmetic, reading)


@contextlib.contextmanager
def built_probe() -> Iterator[Callable[[int], Machine]]:
    """Compiles the probe for this processor. Each call of it, with a number of threads, takes about two seconds."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "probe")
        source = Path(__file__).with_suffix(".cpp")
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        flags = ["-std=c++17", "-O3", native, "-ffp-contract=fast", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        yield lambda threads: Machine(**json.loads(subprocess.check_output([program, str(threads)])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    shape = Shape.of(args.model)
    with built_probe() as probe:
        machine = probe(args.threads)
    print(f"{args.threads} threads: {machine}\nThe limit for {args.model}, in tokens/s:")
    print(" " * 6, *(f"{name:>8}" for name in STANDARD))
    for precision in BITS:
        print(f"{precision:6}", *(f"{limit(machine, shape, precision, each):8.0f}" for each in STANDARD.values()))


if __name__ == "__main__":
    main()
