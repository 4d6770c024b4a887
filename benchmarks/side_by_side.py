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


def sittings(names: list[str]) -> list[list[str]]:
    """The long workloads get servers of their own: llama.cpp would make every client's slot that long."""
    return [own for usual in (True, False) if (own := [name for name in names if (name in USUAL) == usual])]


def llama(args: argparse.Namespace, gguf: str, names: list[str]) -> HttpServer:
    slots, context = max(STANDARD[name].clients for name in names), max(STANDARD[name].context for name in names)
    sizes = ["-t", str(args.threads), "-np", str(slots), "-c", str(slots * (context + 256))]
    return HttpServer(LLAMA, [args.llama_server, "-m", gguf, *sizes, *shlex.split(args.llama_flags)])


def contenders(args: argparse.Namespace, precision: str, names: list[str]) -> list[Contender]:
    """OpenVINO comes before llama.cpp, which is the likelier to be given up."""
    threads = str(args.threads)
    command = [sys.executable, "-m", "server", "serve", args.model, "--device", "cpu", "--threads", threads]
    command += ["--speculative", "off"]
    command += [] if precision == "16-bit" else ["--quantization", precision]
    field: list[Contender] = [HttpServer(OURS, command + shlex.split(args.octavo_flags))]
    if folder := dict(args.openvino_model).get(precision):
        script = str(Path(__file__).with_name("openvino_peer.py"))
        cache = (OPENVINO_CACHE | dict(args.openvino_cache))[precision]
        field.append(OpenVino(OPENVINO, [args.openvino_python, script, folder, threads, cache]))
    if gguf := dict(args.gguf).get(precision):
        field.append(llama(args, gguf, names))
    return field


def time_limit(args: argparse.Namespace, precision: str, workload: str, server: str) -> float | None:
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
    shape, field = Shape.of(args.model), contenders(args, precision, names)
    with contextlib.ExitStack() as running:
        for contender in field:
            running.callback(contender.stop)
            contender.start()
        for name in names * args.rounds:
            workload, seed, machine = STANDARD[name], str(time.time_ns()), probe(args.threads)
            print(f"{precision} {name}: {machine}", file=sys.stderr)
            for contender in field:
                allowed = time_limit(args, precision, name, contender.name)
                taken = contender.seconds(workload, seed, allowed)
                seconds = taken or allowed
                assert seconds
                speed, gave_up = round(workload.counted_tokens() / seconds, 2), taken is None
                now = datetime.now(UTC).isoformat(timespec="seconds")
                found = Measurement(now, args.model, precision, name, contender.name, speed, gave_up, machine, shape)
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
                for names in sittings(chosen):
                    compare(args, precision, names, probe)
    print(results.markdown(results.read(args.file)))


if __name__ == "__main__":
    main()
