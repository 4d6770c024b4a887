"""How the CPU kernels scale: single steps on 1, 2, 4 and more threads, beside what the machine itself gains.

python -m benchmarks.scaling [SHAPE ...] [--threads N ...] [--quantization int4] [--rehearse]

With --rehearse, one thread does and times every task, so any number of threads can be tried on any machine. That shows
how well the work divides, and nothing of what memory or waiting at the barriers would cost.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.machine import built_probe
from benchmarks.random_model import SHAPES, random_engine, start_after
from config.logs import configure_logs
from config.machine import default_threads
from config.settings import Settings
from engine.core import Engine
from engine.kernels.cpu import _native
from engine.kernels.cpu.backend import CpuBackend

_SECONDS = 0.5  # of steps for each figure, after one that warms up
_MOST_STEPS = 30
_PROMPT_STEPS = 2
_TIMED = "ms for a step (of them linear layers, attention)"
_REHEARSED = "times as fast as one thread (barriers in a step, tasks between two)"


class Load(NamedTuple):
    """What one step computes."""

    sequences: int
    history: int  # the tokens that each has in the cache
    prompt: int = 0  # tokens that it reads in each step, where it does not decode

    @property
    def unread(self) -> int:
        """The tokens that each sequence starts with beyond its history."""
        return self.prompt * (_PROMPT_STEPS + 1) if self.prompt else 1


LOADS = {
    "1 row": Load(sequences=1, history=64),
    "1 row at 7,168": Load(sequences=1, history=7168),
    "32 rows": Load(sequences=32, history=96),
    "prompt": Load(sequences=1, history=512, prompt=256),
}


def step_milliseconds(engine: Engine, load: Load) -> dict[str, float]:
    """The milliseconds of the median step, and the mean of each kernel within a step."""
    assert isinstance(engine.backend, CpuBackend)
    start_after(engine, load.sequences, load.history, load.unread)
    engine.step()
    before = engine.backend.device.seconds
    times: list[float] = []
    most_steps = _PROMPT_STEPS if load.prompt else _MOST_STEPS
    while len(times) < most_steps and (len(times) < 2 or sum(times) < _SECONDS):
        started = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - started)
    after = engine.backend.device.seconds
    engine.scheduler.abort(0)
    kernels = {name: 1000 * (after[name] - before.get(name, 0)) / len(times) for name in ("linear", "attention")}
    return {"all": 1000 * statistics.median(times)} | kernels


def timed(engine: Engine, load: Load) -> str:
    """A cell of the table: the time of a step, and of its two main kernels."""
    return "{all:.1f} ({linear:.1f}, {attention:.1f})".format_map(step_milliseconds(engine, load))


def rehearsed(engine: Engine, load: Load) -> str:
    """A cell of the table: how much faster a step would be if its tasks ran at once, and how they divide."""
    assert isinstance(engine.backend, CpuBackend)
    start_after(engine, load.sequences, load.history, load.unread)
    engine.step()
    gains = []
    for _ in range(_PROMPT_STEPS if load.prompt else 5):  # the best, since any interruption lands on some task
        tally = _native.Tally()
        engine.backend.device.rehearse(tally)
        started = time.perf_counter()
        engine.step()
        seconds = time.perf_counter() - started
        engine.backend.device.rehearse(None)
        gains.append(seconds / (seconds - tally.work + tally.longest))
    engine.scheduler.abort(0)
    return f"{max(gains):.1f} ({tally.calls}, {tally.tasks // max(1, tally.calls)})"


def main() -> None:
    most = default_threads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"any of {', '.join(SHAPES)}; default: the first")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({min(most, 2**i) for i in range(11)}))
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    configure_logs(Settings(log_level="warning"))
    if not args.rehearse:
        with built_probe() as probe:
            for threads in args.threads:
                print(f"{threads:3} threads: {probe(threads)}", flush=True)
    measure = rehearsed if args.rehearse else timed
    for shape in args.shapes or list(SHAPES)[:1]:
        print(f"{shape}, {args.quantization or '16-bit'}: {_REHEARSED if args.rehearse else _TIMED}")
        print("threads", *(f"{name:>24}" for name in LOADS))
        for threads in args.threads:
            settings = {"threads": threads, "quantization": args.quantization, "max_num_batched_tokens": 256}
            engine = random_engine(SHAPES[shape], device="cpu", **settings)
            cells = [measure(engine, load) for load in LOADS.values()]
            print(f"{threads:7}", *(f"{cell:>24}" for cell in cells), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
