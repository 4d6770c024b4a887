"""`octavo bench`: the speed of any OpenAI-compatible server."""

import argparse
import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

from server.commands.bench.workloads import STANDARD, USUAL, WARM_UP, Workload
from server.commands.local_server import add_server_flags

_CUSTOM = Workload(clients=8, requests=32, prompt_tokens=(128, 128), output_tokens=(128, 128))
_NAMES = [*STANDARD, "custom"]


def _number(kind: Callable[[str], float], least: float, noun: str) -> Callable[[str], float]:
    """Makes an argparse type for a finite number from `least` up."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
            if least <= value < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} of at least {least:g}")

    return parse


def _lengths(text: str) -> tuple[int, int]:
    """Parses a length or a range of lengths into its least and its most."""
    ends = text.split("-")
    if len(ends) > 2 or not all(map(str.isdecimal, ends)) or not 1 <= int(ends[0]) <= int(ends[-1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a length such as 128, or a range such as 16-192")
    return int(ends[0]), int(ends[-1])


def _name(text: str) -> str:
    if text not in _NAMES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_NAMES)}")
    return text


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    count = _number(int, 1, "a whole number")
    positive = _number(float, 0.001, "a number")
    add = parser.add_argument
    add("workloads", nargs="*", type=_name, metavar="WORKLOAD", help=f"{', '.join(_NAMES)}. Default: the first five.")
    add_server_flags(parser)
    add("--model", help="Default: the first that the server lists.")
    add("--seed", help="Chooses the prompts' tokens. Default: new ones, which no cache holds.")
    add("--timeout", type=positive, default=600, metavar="SECONDS", help="Of silence in one request. Default: 600.")
    add("--json", action="store_true", help="Print the figures as JSON.")
    custom = parser.add_argument_group("the custom workload", "Any of these flags adds it to the named workloads.")
    pace = custom.add_mutually_exclusive_group()
    add = custom.add_argument
    pace.add_argument("--clients", type=count, metavar="N", help="Each waits for its reply, then sends. Default: 8.")
    pace.add_argument("--rate", type=positive, metavar="PER_SECOND", help="Send at this rate, without waiting.")
    add("--requests", type=count, metavar="N", help="In all. Default: 32, or two for each client if that is more.")
    add("--prompt-tokens", type=_lengths, metavar="N[-M]", help="After the shared prefix. Default: 128.")
    add("--output-tokens", type=_lengths, metavar="N[-M]", help="Default: 128.")
    add("--shared-prefix", type=_number(int, 0, "a whole number"), metavar="N", help="In tokens. Default: 0.")
    add("--temperature", type=_number(float, 0, "a number"), metavar="T", help="Above 0, with top-p 0.95. Default: 0.")


def chosen_workloads(args: argparse.Namespace) -> dict[str, Workload]:
    """The workloads that the command line asks for, by name."""
    given = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(Workload)}
    changes = {name: value for name, value in given.items() if value is not None}
    names = [*args.workloads, "custom"] if changes else args.workloads or USUAL
    changes.setdefault("requests", max(_CUSTOM.requests, 2 * (args.clients or 0)))
    return {name: STANDARD.get(name) or dataclasses.replace(_CUSTOM, **changes) for name in names}


def run_bench(args: argparse.Namespace) -> int:
    """Measures the server at `args.url`, prints the figures, and returns the exit status.

    Workloads that ended before a failure are still reported.
    """
    import uvloop

    from server.commands.bench.driver import Driver, progress
    from server.commands.bench.timing import Figures, table
    from server.commands.client import ClientError, Endpoint

    workloads = chosen_workloads(args)
    seed = args.seed or str(time.time_ns())
    results: dict[str, Figures] = {}
    try:
        endpoint = Endpoint(args.url, args.api_key, args.timeout)
        driver = Driver(endpoint, args.model or uvloop.run(endpoint.first_model()))
        uvloop.run(driver.measure(WARM_UP, seed + "warm-up"))
        for name, workload in workloads.items():
            with progress(name, workload.requests) as on_reply:
                results[name] = uvloop.run(driver.measure(workload, seed + name, on_reply))
    except ClientError as error:
        words = "".join(character if character.isprintable() else " " for character in str(error)).split()
        print("octavo:", *words, file=sys.stderr)  # a server's text must not be able to drive the terminal
        return 1
    finally:
        if results and args.json:
            figures: dict[str, Any] = {name: dataclasses.asdict(each) for name, each in results.items()}
            print(json.dumps({"url": endpoint.url, "model": driver.model, "seed": seed, "workloads": figures}))
        elif results:
            print(table(results))
    return 0
