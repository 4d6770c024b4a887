"""What the machine is: its software, its processor, its GPU, and that GPU's limits.

python -m benchmarks.gpu.facts [--tiny]
"""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu.cases import Cases, Figures, run_cases
from benchmarks.gpu.timing import Meter, open_card
from config.machine import default_threads, free_memory

_GIB = 1 << 30


def card(meter: Meter) -> Figures:
    gpu = meter.card.describe()
    return {
        "name": gpu.name,
        "capability": "{}.{}".format(*meter.card.capability),
        "multiprocessors": gpu.multiprocessors,
        "free_gib": gpu.free_bytes / _GIB,
    }


def limits(meter: Meter) -> Figures:
    return {
        "rated_gb_s": meter.bandwidth / 1e9,
        "summing_gb_s": meter.read_rate() / 1e9,
        "cublas_tflop_s": meter.peak / 1e12,
    }


def driver(_: Meter) -> Figures:
    fields = "driver_version", "clocks.max.sm", "clocks.max.memory", "power.limit"
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    gpus = subprocess.check_output(command, text=True).splitlines()
    return {"gpus": len(gpus), **dict(zip(fields, gpus[0].split(", "), strict=True))}


def software(_: Meter) -> Figures:
    packages = {name: version(name) for name in ("triton", "numpy", "transformers")}
    return {"python": platform.python_version(), "torch": torch.__version__, **packages, "kernel": platform.release()}


def host(_: Meter) -> Figures:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "default_threads": default_threads(),
        "free_gib": free_memory() / _GIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="lets Triton's interpreter stand in for the GPU")
    tiny = parser.parse_args().tiny
    facts = [card, software, host, limits] if tiny else [card, software, host, limits, driver]
    cases: Cases[Meter] = {each.__name__: each for each in facts}
    sys.exit(0 if run_cases(lambda: Meter(open_card(tiny)), cases) else 1)


if __name__ == "__main__":
    main()
