"""Times single steps of the engine, in this process, and breaks each down by kernel.

python -m benchmarks.steps [MODEL] [any flag of octavo serve]
"""

import math
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.engine_driver import open_engine, random_tokens, read_settings, start_decoding
from engine.core import Engine
from engine.kernels.cpu.backend import CpuBackend
from engine.messages import Submit
from engine.sampling import Sampling


class Decode(NamedTuple):
    """A batch of sequences that are decoding."""

    rows: int
    own_tokens: int
    shared_tokens: int = 0  # of a common prefix
    temperature: float = 0.0


DECODES = {
    "1 row": Decode(rows=1, own_tokens=64),
    "4 rows": Decode(rows=4, own_tokens=32),
    "8 rows": Decode(rows=8, own_tokens=32),
    "16 rows": Decode(rows=16, own_tokens=32),
    "32 rows of 96, sampled": Decode(rows=32, own_tokens=96, temperature=0.8),
    "16 rows after 2,048 shared": Decode(rows=16, own_tokens=8, shared_tokens=2048),
}
STEPS = 12


def measure(engine: Engine, name: str, steps: int) -> None:
    """Runs some steps, and prints their mean time and each kernel's part of it."""
    assert isinstance(engine.backend, CpuBackend)
    before = engine.backend.device.seconds
    times = []
    for _ in range(steps):
        started = time.perf_counter()
        engine.step()
        times.append(1000 * (time.perf_counter() - started))
    after = engine.backend.device.seconds
    kernels = {kernel: 1000 * (seconds - before.get(kernel, 0)) / steps for kernel, seconds in after.items()}
    kernels["python"] = statistics.mean(times) - sum(kernels.values())
    parts = "  ".join(f"{kernel} {ms:.1f}" for kernel, ms in kernels.items())
    print(f"{name:28} {statistics.mean(times):7.1f} ms (best {min(times):.1f})  {parts}", flush=True)


def main() -> None:
    settings = read_settings(__doc__)
    engine = open_engine(settings, speculative="off")

    prompt = random_tokens(2048)
    engine.scheduler.submit(Submit(0, prompt, Sampling(max_tokens=1, temperature=0.0)))
    chunk = engine.plan.step_tokens
    measure(engine, f"{chunk} of a 2,048 prompt", math.ceil(len(prompt) / chunk))
    for name, decode in DECODES.items():
        prompts = [prompt[: decode.shared_tokens] + random_tokens(decode.own_tokens) for _ in range(decode.rows)]
        start_decoding(engine, prompts, decode.temperature)
        measure(engine, name, STEPS)
        engine.scheduler.abort(0)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
