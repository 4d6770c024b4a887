"""Times single steps of the engine, in this process, and breaks each down by kernel.

python -m benchmarks.steps [MODEL] [any flag of octavo serve]
"""

import statistics
import time

import torch

from benchmarks.engine_driver import open_engine, random_tokens, read_settings, start_decoding
from engine.core import Engine
from engine.kernels.cpu.backend import CpuBackend
from engine.messages import Submit
from engine.sampling import Sampling

# Name: rows, tokens that they share, tokens of their own, temperature.
DECODES = {
    "1 row": (1, 0, 64, 0.0),
    "4 rows": (4, 0, 32, 0.0),
    "8 rows": (8, 0, 32, 0.0),
    "16 rows": (16, 0, 32, 0.0),
    "32 rows of 96, sampled": (32, 0, 96, 0.8),
    "16 rows after 2,048 shared": (16, 2048, 8, 0.0),
}
STEPS = 12


def measure(engine: Engine, name: str, steps: int) -> None:
    assert isinstance(engine.backend, CpuBackend)
    before, times = engine.backend.device.seconds, []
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
    chunk = settings.max_num_batched_tokens
    measure(engine, f"{chunk} of a 2,048 prompt", -(-len(prompt) // chunk))
    for name, (rows, shared, own, temperature) in DECODES.items():
        start_decoding(engine, [prompt[:shared] + random_tokens(own) for _ in range(rows)], temperature)
        measure(engine, name, STEPS)
        engine.scheduler.abort(0)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
