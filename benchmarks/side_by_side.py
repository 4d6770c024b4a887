"""Octavo beside OpenVINO GenAI and llama.cpp's server, on the standard workloads.

python -m benchmarks.side_by_side RESULTS.jsonl [--llama-server PATH --gguf 16-bit=FILE ...] [--report]

A machine's speed drifts, so all the servers of one precision stay loaded and take turns, workload by workload. Each
measurement is added to the file at once, and the table covers all that the file holds. A peer runs at the precisions
for which it has a model.
"""

import argparse
import contextlib
import shlex
import signal
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import results
from benchmarks.contenders import Contender, HttpServer, OpenVino
from benchmarks.machine import BITS, MODEL, Machine, Shape, built_probe
from benchmarks.results import LLAMA, OPENVINO, OURS, Measurement, Speed
from config.machine import default_threads
from server.commands.bench.workloads import STANDARD, USUAL

QUANTIZED_WORKLOADS = ["solo", "batch", "prefill"]
LLAMA_FLAGS = "--no-kv-unified"
OPENVINO_CACHE = {"16-bit": "bf16", "int8": "u8", "int4": "u8"}


def _for_precision(text: str) -> tuple[str, str]:
    precision, _, value = text.partition("=")
    if precision not in BITS or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not PRECISION=VALUE, with one of {', '.join(BITS)}")
    return precision, value


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("file", type=Path, help="The measurements, as lines of JSON.")
    add("--report", action="store_true", help="Only print the file's table.")
    add("--model", default=MODEL)
    add("--precisions", nargs="+", choices=BITS, default=list(BITS))
    add("--workloads", nargs="+", choices=STANDARD, help="Default: all at 16 bits, else solo, batch and prefill.")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=default_threads())
    add("--give-up-after", type=float, metavar="FACTOR", help="Stop a peer at this many times the other's best time.")
    add("--octavo-flags", default="", metavar="FLAGS", help="More flags for `octavo serve`.")
    add("--llama-server", metavar="PATH")
    add("--llama-flags", default=LLAMA_FLAGS, metavar="FLAGS", help="Default: %(default)s")
    add("--openvino-python", metavar="PATH", help="A Python that has openvino-genai.")
    for flag, value, text in [
        ("--gguf", "FILE", "llama.cpp's model."),
        ("--openvino-model", "FOLDER", "OpenVINO's exported model."),
        ("--openvino-cache", "TYPE", "Default: bf16 at 16 bits (which some processors refuse: use f16), else u8."),
    ]:
        add(flag, nargs="+", action="extend", type=_for_precision, default=[], metavar=f"PRECISION={value}", help=text)
    args = parser.parse_args()
    if bool(args.gguf) != bool(args.llama_server) or bool(args.openvino_model) != bool(args.openvino_python):
        parser.error("--gguf goes with --llama-server, and --openvino-model with --openvino-python")
    if args.give_up_after is not None and not args.give_up_after >= 1:
        parser.error("--give-up-after must be at least 1")
    return args


def workload_groups(names: list[str]) -> list[list[str]]:
    """Splits the workloads into the usual ones and the long ones.

    Each group gets servers of its own, since llama.cpp would make every client's slot as long as the longest.
    """
    usual = [name for name in names if name in USUAL]
    long = [name for name in names if name not in USUAL]
    return [group for group in (usual, long) if group]


def llama(args: argparse.Namespace, gguf: str, names: list[str]) -> HttpServer:
    """llama.cpp's server, with enough slots and context for the named workloads."""
    slots = max(STANDARD[name].clients for name in names)
    context = max(STANDARD[name].context for name in names)
    sizes = ["-t", str(args.threads), "-np", str(slots), "-c", str(slots * (context + 256))]
    return HttpServer(LLAMA, [args.llama_server, "-m", gguf, *sizes, *shlex.split(args.llama_flags)])


def contenders(args: argparse.Namespace, precision: str, names: list[str]) -> list[Contender]:
    """The servers that have a model at this precision. llama.cpp is last, as the likeliest to be given up."""
    threads = str(args.threads)
    command = [sys.executable, "-m", "server", "serve", args.model, "--device", "cpu", "--threads", threads]
    command += ["--speculative", "off"]
    if precision != "16-bit":
        command += ["--quantization", precision]
    servers: list[Contender] = [HttpServer(OURS, command + shlex.split(args.octavo_flags))]
    if folder := dict(args.openvino_model).get(precision):
        script = str(Path(__file__).with_name("openvino_peer.py"))
        cache = (OPENVINO_CACHE | dict(args.openvino_cache))[precision]
        servers.append(OpenVino(OPENVINO, [args.openvino_python, script, folder, threads, cache]))
    if gguf := dict(args.gguf).get(precision):
        servers.append(llama(args, gguf, names))
    return servers


def time_limit(args: argparse.Namespace, precision: str, workload: str, server: str) -> float | None:
    """The seconds after which a peer is given up, by the other peer's best so far. None for no limit."""
    if server == OURS or not args.give_up_after:
        return None
    speeds = [
        each.tokens_per_s
        for each in results.read(args.file)
        if (each.model, each.precision, each.workload, each.gave_up) == (args.model, precision, workload, False)
        and each.server in set(results.rivals(precision)) - {server}
    ]
    return args.give_up_after * STANDARD[workload].counted_tokens() / max(speeds) if speeds else None


def compare(args: argparse.Namespace, precision: str, names: list[str], probe: Callable[[int], Machine]) -> None:
    """Measures every server on the named workloads, in turns, and adds each result to the file."""
    shape = Shape.of(args.model)
    servers = contenders(args, precision, names)
    with contextlib.ExitStack() as running:
        for contender in servers:
            running.callback(contender.stop)
            contender.start()
        for name in names * args.rounds:
            workload = STANDARD[name]
            seed = str(time.time_ns())
            machine = probe(args.threads)
            print(f"{precision} {name}: {machine}", file=sys.stderr)
            for contender in servers:
                allowed = time_limit(args, precision, name, contender.name)
                taken = contender.seconds(workload, seed, allowed)
                seconds = taken or allowed
                assert seconds
                speed = round(workload.counted_tokens() / seconds, 2)
                gave_up = taken is None
                now = datetime.now(UTC).isoformat(timespec="seconds")
                found = Measurement(
                    time=now,
                    model=args.model,
                    precision=precision,
                    workload=name,
                    server=contender.name,
                    tokens_per_s=speed,
                    gave_up=gave_up,
                    machine=machine,
                    shape=shape,
                )
                results.append(args.file, found)
                print(f"  {contender.name:10} {Speed(speed, gave_up)} tokens/s", file=sys.stderr)


def main() -> None:
    args = read_arguments()
    if not args.report:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind
        args.file.touch()
        with built_probe() as probe:
            for precision in args.precisions:
                chosen = args.workloads or (list(STANDARD) if precision == "16-bit" else QUANTIZED_WORKLOADS)
                for names in workload_groups(chosen):
                    compare(args, precision, names, probe)
    print(results.markdown(results.read(args.file)))


if __name__ == "__main__":
    main()
