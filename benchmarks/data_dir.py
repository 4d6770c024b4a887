"""What --data-dir gains and costs, over HTTP: a long prefix from disk, the writing of blocks, and a batch.

    python -m benchmarks.data_dir [--rounds 5] [MODEL] [settings of `octavo serve`]

The folder is a temporary one, so TMPDIR chooses the disk.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from benchmarks.contenders import HttpServer
from server.commands.bench.workloads import STANDARD, Body

_COMPLETIONS = "/v1/completions"
_BATCH = STANDARD["batch"]
_WHOLE: Body = {"stream": False, "stream_options": None}
_SHORT: Body = {"prompt": [1000], "max_tokens": 1}


def timed(server: HttpServer, body: Body) -> tuple[float, Any]:
    """Returns the seconds that a completion takes, and its reply."""
    started = time.perf_counter()
    reply = server.post(_COMPLETIONS, body)
    return time.perf_counter() - started, reply


def restart(server: HttpServer, folder: str) -> None:
    """Restarts the server with a cold disk. Without direct I/O, the blocks must also leave the page cache."""
    server.stop()
    for path in Path(folder).rglob("*.block"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    server.start()


def long_prompt(seed: str) -> Body:
    """A request for one token after a prefix of 7,168 tokens and 16 more."""
    return STANDARD["deep"].bodies(seed)[0] | _WHOLE | {"max_tokens": 1, "logprobs": 5}


def blocks_read(server: HttpServer) -> int:
    return int(httpx.get(f"{server.url}/v1/cache/stats", trust_env=False).json()["disk_read_blocks"])


def small_pool(settings: list[str]) -> list[str]:
    """The flags for a pool that one long prompt nearly fills."""
    flags = ["--max-model-len", "8192", "--kv-cache-budget"]
    command = [sys.executable, "-m", "server", "plan", "--json", *settings, *flags, "auto"]
    plan = json.loads(subprocess.check_output(command))
    return [*flags, str(plan["budget_bytes"] // plan["sequences"])]


def print_hits(server: HttpServer, folder: str) -> None:
    """Prints how soon a long prompt is answered from the disk, after an eviction and after a restart."""
    body = long_prompt("prefix")
    cold, expected = timed(server, body)
    print(f"Computed, the first token takes {cold:.2f} s.")

    def print_hit(after: str) -> None:
        seconds, reply = timed(server, body)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        same = reply["choices"] == expected["choices"]
        outcome = f"{cached} tokens were cached, and the logprobs {'are the same' if same else 'DIFFER'}"
        print(f"After {after}, it takes {seconds:.2f} s: {cold / seconds:.0f} times sooner. {outcome}.", flush=True)

    for other in ("one", "another"):
        server.post(_COMPLETIONS, long_prompt(other))
    before = blocks_read(server)
    print_hit("an eviction")
    print(f"{blocks_read(server) - before} blocks came from the disk.")
    restart(server, folder)
    print_hit("a restart")
    restart(server, folder)
    gaps = server.gaps_beside(lambda: server.post(_COMPLETIONS, body))
    worst = f"at worst {gaps.worst:.0f} ms until that request is answered"
    print(f"A stream's gap is {gaps.alone:.0f} ms, and {worst}.", flush=True)


def batch_seconds(server: HttpServer, seed: str, meanwhile: Callable[[], object] = lambda: time.sleep(0.1)) -> float:
    """Times the `batch` workload through /v1/batches, from the upload until the batch has completed."""
    bodies = enumerate(_BATCH.bodies(seed))
    lines = [{"custom_id": str(n), "method": "POST", "url": _COMPLETIONS, "body": body | _WHOLE} for n, body in bodies]
    content = "\n".join(map(json.dumps, lines))
    started = time.perf_counter()
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        file = http.post("/v1/files", data={"purpose": "batch"}, files={"file": content.encode()}).json()
        batch = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": _COMPLETIONS}).json()
        while True:
            batch = http.get(f"/v1/batches/{batch['id']}").json()
            if batch["status"] in ("completed", "failed"):
                break
            meanwhile()
    if batch["request_counts"]["completed"] != _BATCH.requests:
        raise SystemExit(f"The batch did not succeed: {batch}")
    return time.perf_counter() - started


def print_rates(plain: HttpServer, keeping: HttpServer, rounds: int) -> None:
    """Prints the speed of the `batch` workload without a folder, with the disk cache, and as a batch job."""
    cases: dict[str, Callable[[str], float | None]] = {
        "`batch` without a folder": lambda seed: plain.seconds(_BATCH, seed, None),
        "`batch` with the disk cache": lambda seed: keeping.seconds(_BATCH, seed, None),
        "the same through /v1/batches": lambda seed: batch_seconds(keeping, seed),
    }
    rates = {name: list[float]() for name in cases}
    for turn in range(rounds):
        for name in reversed(cases) if turn % 2 else cases:
            seconds = cases[name](f"{name} {turn}")
            assert seconds, "there is no time limit"
            rates[name].append(_BATCH.counted_tokens() / seconds)
    without_folder = next(iter(rates.values()))
    for name, own in rates.items():
        shares = sorted(rate / base for rate, base in zip(own, without_folder, strict=True))
        spread = f"{statistics.median(shares):.3f} ({shares[0]:.2f} to {shares[-1]:.2f})"
        print(f"{name:30}{statistics.median(own):7.1f} tokens/s, {spread}", flush=True)


def print_waits(server: HttpServer) -> None:
    """Prints how long a first token takes alone, and beside a batch job."""
    alone = statistics.median(timed(server, _SHORT)[0] for _ in range(5))
    waits: list[float] = []

    def ask() -> None:
        time.sleep(1)
        waits.append(timed(server, _SHORT)[0])

    batch_seconds(server, "beside", ask)
    beside = f"{1000 * statistics.median(waits):.0f} ms beside a batch, and {1000 * max(waits):.0f} ms at worst"
    print(f"A first token takes {1000 * alone:.0f} ms alone, {beside}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    args, settings = parser.parse_known_args()
    serve = [sys.executable, "-m", "server", "serve", *settings, "--speculative", "off"]
    with tempfile.TemporaryDirectory() as folder:
        plain = HttpServer("Octavo", serve)
        serve_keeping = [*serve, "--data-dir", folder, "--disk-cache-budget", "4GiB"]
        evicting = HttpServer("Octavo with a small pool", [*serve_keeping, *small_pool(settings)])
        keeping = HttpServer("Octavo with a folder", serve_keeping)
        try:
            evicting.start()
            print_hits(evicting, folder)
            evicting.stop()
            keeping.start()
            plain.start()
            print_rates(plain, keeping, args.rounds)
            print_waits(keeping)
        finally:
            for server in evicting, plain, keeping:
                server.stop()


if __name__ == "__main__":
    main()
