"""Many clients on a small pool, with disconnects and bad requests, while the worker is killed again and again.

python -m benchmarks.soak [--seconds 600] [--clients 200] [--kills 5]

It starts a server of its own on loopback, and exits with status 1 unless every request that its client waited for ends
as it does alone, nothing hangs, no block leaks, and memory is flat after the first third.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from benchmarks.soak_requests import BAD, CHAT, Answer, good_requests

_PATIENCE = 300  # seconds; whatever takes longer has hung
_FLAT = 1.05  # the last third's peak memory over the middle third's
_DROPPED = 0.12  # the share of all requests
_BAD = 0.08  # likewise


@dataclass(frozen=True)
class Plan:
    """The sizes of a run. Each field is also a flag."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    seconds: float = 600
    requests: int = 0  # if not 0, the run ends after this many instead
    clients: int = 200
    kills: int = 5
    distinct: int = 60  # requests to choose from
    kv_cache_budget: str = "64MiB"
    seed: int = 0
    adapter: str = ""  # a folder, which serves every other request
    disk_cache_budget: str = "0"  # in a temporary folder


@dataclass
class Report:
    """What a run counted, and what went wrong."""

    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    memory: list[tuple[float, int, int]] = field(default_factory=list)  # progress, the front end's bytes, the worker's

    def peaks(self, third: int) -> list[int]:
        """The front end's and the worker's peak memory in one third of the run, counted from 0."""
        samples = [sizes for progress, *sizes in self.memory if min(2, int(3 * progress)) == third]
        return [max(sizes) for sizes in zip(*samples, strict=True)]


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(found[1])
    return 0


async def _until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.05)


class Soak:
    """One run: a server of its own, its clients, and the killing of its workers."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._report = Report()
        self._bodies = good_requests(plan.distinct, random.Random(plan.seed))
        if plan.adapter:
            for body in self._bodies[::2]:
                body["model"] = "adapter"
        self._starts: list[dict[str, Any]] = []  # the log event of each worker that became ready
        self._began = 0.0
        self._sent = 0

    async def run(self) -> Report:
        with tempfile.TemporaryDirectory() as folder:
            return await self._run(folder)

    async def _run(self, folder: str) -> Report:
        plan = self._plan
        flags = ["--port", "0", "--log-format", "json", "--kv-cache-budget", plan.kv_cache_budget]
        flags += ["--device", "cpu"]  # only there is an answer the same under any load
        if plan.adapter:
            flags += ["--lora-modules", f"adapter={plan.adapter}"]
        if plan.disk_cache_budget != "0":
            flags += ["--data-dir", folder, "--disk-cache-budget", plan.disk_cache_budget]
        command = [sys.executable, "-P", "-m", "server", "serve", plan.model, *flags, "--host", "127.0.0.1"]
        own = {name: value for name, value in os.environ.items() if not name.startswith("OCTAVO_")}
        server = await asyncio.create_subprocess_exec(
            *command, stderr=asyncio.subprocess.PIPE, env=own, cwd=Path(__file__).parent
        )
        reading = asyncio.create_task(self._read_log(server))
        try:
            await _until(lambda: self._starts or reading.done())
            if not self._starts:
                raise SystemExit(f"The server did not start: {self._report.faults}")
            url = self._starts[0]["url"]
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as self._http:
                await self._soak(server.pid)
            server.terminate()
            self._expect("exit status", await asyncio.wait_for(server.wait(), _PATIENCE), 0)
        finally:
            if server.returncode is None:
                server.kill()
            await reading
        return self._report

    async def _read_log(self, server: asyncio.subprocess.Process) -> None:
        assert server.stderr
        async for line in server.stderr:
            event = json.loads(line) if line.startswith(b"{") else {"event": "text", "level": "error"}
            if event["event"] in ("ready", "worker_restarted"):
                self._starts.append(event)
            elif event["level"] == "error" and event["event"] != "worker_died":
                self._report.faults.append(f"the server logged {line.decode()[:500]}")

    async def _soak(self, front_pid: int) -> None:
        """Records each request's answer alone, and then runs the load."""
        self._alone = []
        for body in self._bodies:
            await self._http.post("/v1/cache/reset")
            self._alone.append(Answer.of((await self._http.post(CHAT, json=body)).text))
        self._began = time.monotonic()
        clients = [self._client(random.Random(f"{self._plan.seed}/{i}")) for i in range(self._plan.clients)]
        await asyncio.gather(*clients, self._kill(), self._watch(front_pid))
        await self._check_idle()

    @property
    def _progress(self) -> float:
        """The share of the run that is done, from 0 to 1."""
        plan = self._plan
        return self._sent / plan.requests if plan.requests else (time.monotonic() - self._began) / plan.seconds

    async def _client(self, rng: random.Random) -> None:
        """Sends requests until the run ends: bad ones, ones that it drops, and ones whose answers it compares."""
        while self._progress < 1:
            self._sent += 1
            roll = rng.random()
            place = rng.randrange(len(self._bodies))
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            body = self._bodies[place] | (streamed if rng.random() < 0.7 else {})
            try:
                async with asyncio.timeout(_PATIENCE):
                    if roll < _BAD:
                        path, content, status = rng.choice(BAD)
                        reply = await self._http.post(path, content=content)
                        self._expect(f"{content[:60]!r}", reply.status_code, status)
                        self._report.counts["bad"] += 1
                    elif roll < _BAD + _DROPPED:
                        await self._drop(body | streamed, rng)
                    else:
                        answer = Answer.of((await self._http.post(CHAT, json=body)).text)
                        self._expect(f"request {place}", answer, self._alone[place])
                        self._report.counts["compared"] += 1
            except (TimeoutError, ValueError, httpx.HTTPError) as error:
                self._report.faults.append(f"request {place} ended with {error!r}")
                await asyncio.sleep(1)

    async def _drop(self, body: dict[str, Any], rng: random.Random) -> None:
        """Starts a stream and leaves after a few lines, or sooner, while the request may still be waiting."""
        lines = rng.randint(1, 16)
        with contextlib.suppress(TimeoutError):
            async with (
                asyncio.timeout(rng.choice([0.05, 1, None])),
                self._http.stream("POST", CHAT, json=body) as reply,
            ):
                async for _ in reply.aiter_lines():
                    lines -= 1
                    if lines == 0:
                        break
        self._report.counts["dropped"] += 1

    async def _kill(self) -> None:
        """Kills the worker at roughly even intervals."""
        rng = random.Random(self._plan.seed)
        kills = self._plan.kills
        for done in range(kills):
            await self._kill_at((done + rng.uniform(0.7, 1.3)) / (kills + 1))

    async def _kill_at(self, progress: float) -> None:
        await _until(lambda: self._progress >= progress)
        workers = len(self._starts)
        os.kill(self._starts[-1]["worker_pid"], signal.SIGKILL)
        await asyncio.wait_for(_until(lambda: len(self._starts) > workers), _PATIENCE)
        self._report.counts["kills"] += 1

    async def _watch(self, front_pid: int) -> None:
        """Samples both processes' memory until the run ends."""
        while (progress := self._progress) < 1:
            sizes = _resident_bytes(front_pid), _resident_bytes(self._starts[-1]["worker_pid"])
            self._report.memory.append((progress, *sizes))
            await asyncio.sleep(0.5)

    async def _check_idle(self) -> None:
        """Checks that nothing is left. The reset waits for a step, so the worker has seen every abort before it."""
        await asyncio.sleep(0.5)
        await self._http.post("/v1/cache/reset")
        stats = (await self._http.get("/v1/cache/stats")).json()
        for name in ("running", "waiting", "used_blocks", "cached_blocks"):
            self._expect(f"{name} at the end", stats[name], 0)
        self._expect("workers started", len(self._starts), self._plan.kills + 1)
        self._expect("disk_blocks at the end", stats["disk_blocks"], 0)
        for name in ("preemptions", "disk_read_blocks", "draft_tokens", "accepted_draft_tokens"):
            self._report.counts[name] = stats[name]

    def _expect(self, what: str, found: object, expected: object) -> None:
        if found != expected:
            self._report.faults.append(f"{what}: {found}, where {expected} was expected")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in vars(Plan()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default, help="%(default)s")
    report = asyncio.run(Soak(Plan(**vars(parser.parse_args()))).run())
    print(", ".join(f"{name}: {count}" for name, count in sorted(report.counts.items())))
    for name, *peaks in zip(("front end", "worker"), *map(report.peaks, range(3)), strict=True):
        print(f"{name}'s peak memory in each third: {', '.join(f'{peak / 1e6:.1f} MB' for peak in peaks)}")
        if peaks[2] > _FLAT * peaks[1]:
            report.faults.append(f"the {name}'s memory grew")
    if not report.counts["preemptions"]:
        report.faults.append("nothing was preempted, so lower --kv-cache-budget")
    print(*report.faults[:20], f"{len(report.faults)} faults", sep="\n")
    return 1 if report.faults else 0


if __name__ == "__main__":
    sys.exit(main())
