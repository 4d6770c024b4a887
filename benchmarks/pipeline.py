"""Two stages of one core each against one stage of one core, beside llama.cpp's RPC on two servers of one core each.

python -m benchmarks.pipeline [--model MODEL] [--llama-bin FOLDER --gguf FILE] [--rounds 3] [--ray-address ADDRESS]

One stage on both cores shows what the second core is worth on this machine, where the two may share its memory's
bandwidth or more. All the servers stay loaded and take turns. The RPC servers listen on the loopback interface.
"""

import argparse
import contextlib
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.contenders import HttpServer
from benchmarks.machine import MODEL
from server.commands.bench.workloads import STANDARD, Workload

ONE_STAGE = "Octavo, one stage"
TWO_THREADS = "Octavo, one stage on both cores"
TWO_STAGES = "Octavo, two stages"
ON_RAY = "Octavo, two stages on Ray"
LLAMA_RPC = "llama.cpp, two RPC servers"
_RPC_START_SECONDS = 30


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=MODEL)
    add("--workloads", nargs="+", choices=STANDARD, default=["batch", "long"])
    add("--rounds", type=int, default=3)
    add("--octavo-flags", default="", metavar="FLAGS", help="More flags for all of Octavo's servers.")
    add("--stage-flags", default="", metavar="FLAGS", help="More flags for those in two stages.")
    add("--ray-address", metavar="ADDRESS", help="Adds a server whose second stage is on this cluster.")
    add("--llama-bin", type=Path, metavar="FOLDER", help="Holds llama-server and ggml-rpc-server.")
    add("--gguf", metavar="FILE", help="llama.cpp's model.")
    add("--llama-rounds", type=int, metavar="N", help="The rounds in which llama.cpp takes part. Default: all.")
    add("--rehearse", action="store_true", help="Tiny workloads, which only show that everything runs.")
    args = parser.parse_args()
    if bool(args.gguf) != bool(args.llama_bin):
        parser.error("--gguf goes with --llama-bin")
    return args


def octavo(args: argparse.Namespace, name: str, flags: list[str]) -> HttpServer:
    command = [sys.executable, "-m", "server", "serve", args.model, "--device", "cpu", "--speculative", "off"]
    return HttpServer(name, [*command, *shlex.split(args.octavo_flags), *flags])


@contextlib.contextmanager
def rpc_server(folder: Path) -> Iterator[str]:
    """Runs one of llama.cpp's RPC servers on one thread, and gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [str(folder / "ggml-rpc-server"), "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + _RPC_START_SECONDS
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{shlex.join(command)} did not start.")
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(server: HttpServer) -> Iterator[HttpServer]:
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextlib.contextmanager
def llama_over_rpc(args: argparse.Namespace, workload: Workload) -> Iterator[HttpServer]:
    """Runs llama.cpp's server with slots for this workload, and half of the layers on each RPC server."""
    with rpc_server(args.llama_bin) as first, rpc_server(args.llama_bin) as second:
        command = [str(args.llama_bin / "llama-server"), "-m", args.gguf, "-t", "1", "--no-kv-unified"]
        command += ["--rpc", f"{first},{second}", "-ngl", "999", "--tensor-split", "1,1"]
        command += ["-np", str(workload.clients), "-c", str(workload.clients * (workload.context + 256))]
        with running(HttpServer(LLAMA_RPC, command)) as server:
            yield server


def measure(args: argparse.Namespace, ours: list[HttpServer], name: str) -> dict[str, list[float]]:
    """Each server's tokens per second on one workload, round by round."""
    workload = STANDARD[name]
    if args.rehearse:
        workload = replace(workload, requests=min(4, workload.requests), prompt_tokens=(40, 40), output_tokens=(4, 4))
    speeds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(llama_over_rpc(args, workload))] if args.gguf else []
        for number in range(args.rounds):
            seed = str(time.time_ns())
            with_peers = args.llama_rounds is None or number < args.llama_rounds
            for server in ours + peers if with_peers else ours:
                seconds = server.seconds(workload, seed, None)
                assert seconds
                speeds[server.name].append(workload.counted_tokens() / seconds)
                print(f"{name}: {server.name}: {speeds[server.name][-1]:.1f} tokens/s", file=sys.stderr)
    return speeds


def main() -> None:
    args = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind
    in_stages = ["--threads", "2", "--pipeline-parallel-size", "2", *shlex.split(args.stage_flags)]
    flags = {ONE_STAGE: ["--threads", "1"], TWO_THREADS: ["--threads", "2"], TWO_STAGES: in_stages}
    if args.ray_address:
        flags[ON_RAY] = [*in_stages, "--threads", "1", "--ray-address", args.ray_address]  # on each node
    with contextlib.ExitStack() as stack:
        ours = [stack.enter_context(running(octavo(args, name, own))) for name, own in flags.items()]
        results = {name: measure(args, ours, name) for name in args.workloads}
    print("| Workload | Server | Rounds | Tokens/s | Times one stage |\n| --- | --- | ---: | ---: | ---: |")
    for name, speeds in results.items():
        for server, own in speeds.items():
            ratio = statistics.median(speed / base for speed, base in zip(own, speeds[ONE_STAGE], strict=False))
            print(f"| `{name}` | {server} | {len(own)} | {statistics.median(own):.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
