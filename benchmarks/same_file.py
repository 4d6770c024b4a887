"""Octavo beside llama.cpp's server on the same GGUF files, and what loading each file costs Octavo.

python -m benchmarks.same_file FILE [FILE ...] [--llama-server PATH]
"""

import argparse
import multiprocessing
import os
import re
import signal
import statistics
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contenders import HttpServer
from benchmarks.results import LLAMA, OURS
from benchmarks.side_by_side import LLAMA_FLAGS, QUANTIZED_WORKLOADS, llama, workload_groups
from config.machine import default_threads
from engine.models.checkpoints.gguf.header import shard_names
from server.commands.bench.workloads import STANDARD


def _memory(field: str) -> int:
    """A figure of this process's memory from /proc, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def load(file: str, threads: int) -> None:
    """Prints the time and the memory that loading a file takes. It must run in a fresh process.

    The file is read once before, so that it is in the page cache.
    """
    import torch

    import engine.kernels.cpu.backend
    import engine.models.checkpoints.gguf.reader  # noqa: F401
    from config.logs import configure_logs
    from config.settings import Settings
    from engine.core import Engine
    from engine.messages import GeneratorModel, Start
    from engine.models.parameter_count import weight_bytes
    from engine.models.reading import read_spec

    size = 0
    for shard in shard_names(file):
        with open(shard, "rb", buffering=0) as stream:
            while piece := stream.read(1 << 20):
                size += len(piece)
    torch.set_num_threads(threads)
    settings = Settings(device="cpu", threads=threads, log_level="error")
    spec = read_spec(Path(file))
    configure_logs(settings)
    before = _memory("VmRSS")
    started = time.perf_counter()
    loaded = Engine(settings, Start({}, GeneratorModel(spec, file, spec.vocab_size)))
    seconds = time.perf_counter() - started
    resident = _memory("VmRSS") - before
    print(
        f"  {size / 1e9:.3f} GB load at {size / seconds / 1e6:.0f} MB/s. The process grew by {resident / size:.3f} "
        f"times the file, where the plan counts {weight_bytes(spec, loaded.plan.precision) / size:.3f}. "
        f"Its peak was {(_memory('VmHWM') - before - resident) / 1e9:.2f} GB more.",
        flush=True,
    )


def compare(args: argparse.Namespace, file: str, names: list[str]) -> None:
    """Prints both servers' median speeds on the named workloads."""
    flags = ["--device", "cpu", "--threads", str(args.threads), "--speculative", "off"]
    ours = HttpServer(OURS, [sys.executable, "-m", "server", "serve", file, *flags])
    peer = llama(args, file, names)
    with ExitStack() as running:
        for server in ours, peer:
            running.callback(server.stop)
            server.start()
        for name in names:
            workload = STANDARD[name]
            rounds = []
            for _ in range(args.rounds):
                seed = str(time.time_ns())
                own_seconds = ours.seconds(workload, seed, None)
                other_seconds = peer.seconds(workload, seed, None)
                assert own_seconds and other_seconds, "there is no time limit"
                own = workload.counted_tokens() / own_seconds
                other = workload.counted_tokens() / other_seconds
                rounds.append((own, other, own / other))
            own, other, ratio = map(statistics.median, zip(*rounds, strict=True))
            print(f"  {name:8} {OURS} {own:.1f}, {LLAMA} {other:.1f} tokens/s, ratio {ratio:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--llama-server", metavar="PATH", help="Without it, only loading is measured.")
    parser.add_argument("--llama-flags", default=LLAMA_FLAGS, metavar="FLAGS", help="Default: %(default)s")
    parser.add_argument("--workloads", nargs="+", choices=STANDARD, default=QUANTIZED_WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3, help="Each figure is the median of these.")
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind
    for file in args.files:
        print(os.path.basename(file), flush=True)
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            fresh.apply(load, (file, args.threads))
        if args.llama_server:
            for names in workload_groups(args.workloads):
                compare(args, file, names)


if __name__ == "__main__":
    main()
