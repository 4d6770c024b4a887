"""What --weight-cache gains and costs: a second start, a worker's replacement, and the speed of mapped weights.

    python -m benchmarks.weight_cache MODEL --tiny MODEL [--rounds 3] [--folder DIR] [settings of `octavo serve`]

The tiny model should have the same container and tokenizer, so that only the weights differ. Comparing the speeds
takes memory for the model twice.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.contenders import HttpServer
from server.commands.bench.workloads import STANDARD

_WORKLOADS = {name: replace(STANDARD[name], requests=1) for name in ("solo", "prefill")}


class StartTimes(NamedTuple):
    """In seconds."""

    start: float  # from the command until the server is ready
    first_token: float  # of its first request, which checks the pieces that it uses
    replacement: float  # from killing the worker until its successor is ready


def time_start(command: list[str]) -> StartTimes:
    started = time.perf_counter()
    command = [*command, "--port", "0", "--log-format", "json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = _next_event(server, "ready")
            was_ready = time.perf_counter()
            body = {"prompt": [1000], "max_tokens": 1}
            httpx.post(f"{ready['url']}/v1/completions", json=body, timeout=600, trust_env=False).raise_for_status()
            answered = time.perf_counter()
            os.kill(ready["worker_pid"], signal.SIGKILL)
            _next_event(server, "worker_restarted")
            return StartTimes(was_ready - started, answered - was_ready, time.perf_counter() - answered)
        finally:
            server.terminate()


def _next_event(server: subprocess.Popen[str], name: str) -> dict[str, Any]:
    """Reads the server's log up to an event of this name."""
    assert server.stderr
    line = ""
    for line in server.stderr:
        event: dict[str, Any] = json.loads(line) if line.startswith("{") else {}
        if event.get("event") == "weight_cache_unused":
            raise SystemExit(event["message"])
        if event.get("event") == name:
            return event
    raise SystemExit(f"The server ended without logging {name}: {line}")


def print_starts(model: list[str], tiny: list[str], rounds: int) -> None:
    """Prints the medians of both models' later starts, which take turns."""
    time_start(tiny)
    print(f"The first start, which writes whatever is missing, takes {time_start(model).start:.1f} s.", flush=True)
    own_rounds, tiny_rounds = zip(*[(time_start(model), time_start(tiny)) for _ in range(rounds)], strict=True)
    for field in StartTimes._fields:
        own = statistics.median(getattr(times, field) for times in own_rounds)
        other = statistics.median(getattr(times, field) for times in tiny_rounds)
        print(f"  {field:12} {own:.2f} s, tiny {other:.2f} s, difference {own - other:+.2f} s", flush=True)


def print_speeds(mapped: HttpServer, in_memory: HttpServer, rounds: int) -> None:
    """Prints the median speeds of both servers, which take turns."""
    with contextlib.ExitStack() as running:
        for server in mapped, in_memory:
            running.callback(server.stop)
            started = time.perf_counter()
            server.start()
            print(f"{server.name}: started and warmed up in {time.perf_counter() - started:.1f} s", flush=True)
        for name, workload in _WORKLOADS.items():
            speeds = []
            for seed in range(rounds + 1):  # the first touches the experts
                own, other = (server.seconds(workload, f"{name}{seed}", None) for server in (mapped, in_memory))
                assert own and other, "there is no time limit"
                speeds.append((workload.counted_tokens() / own, workload.counted_tokens() / other, other / own))
            own, other, ratio = map(statistics.median, zip(*speeds[1:], strict=True))
            ratios = [ratio for _, _, ratio in speeds[1:]]
            print(f"  {name:8} mapped {own:.1f}, in memory {other:.1f} tokens/s, ratio {ratio:.3f}", end=" ")
            print(f"({min(ratios):.2f} to {max(ratios):.2f})", flush=True)
        sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        huge = int(sizes.get("FilePmdMapped:", 0)) / int(sizes["Mapped:"])
        print(f"Huge pages hold {huge:.0%} of all that this machine maps from files.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--tiny", metavar="MODEL", help="Without it, only the speeds are measured.")
    parser.add_argument("--rounds", type=int, default=3, help="Each figure is the median of these.")
    parser.add_argument("--folder", metavar="DIR", help="The weight cache. Default: a temporary folder.")
    args, settings = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind

    def command(model: str, weight_cache: str) -> list[str]:
        flags = ["--device", "cpu", "--speculative", "off", "--weight-cache", weight_cache, *settings]
        return [sys.executable, "-m", "server", "serve", model, *flags]

    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or temporary
        if args.tiny:
            print_starts(command(args.model, folder), command(args.tiny, folder), args.rounds)
        mapped = HttpServer("mapped", command(args.model, folder))
        print_speeds(mapped, HttpServer("in memory", command(args.model, "off")), args.rounds)


if __name__ == "__main__":
    main()
