"""Sends a workload's requests: from a fixed number of clients, or at a fixed rate."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from server.commands.bench.timing import Figures, TimedReply, read_reply
from server.commands.bench.workloads import Body, Workload
from server.commands.client import Endpoint


@dataclass(frozen=True)
class Driver:
    """Sends requests for one model to one server."""

    endpoint: Endpoint
    model: str

    async def complete(self, body: Body, due: float | None = None) -> TimedReply:
        """Sends one request, and times its reply.

        A request that is `due` at some time is timed from then, so a late client hides no wait.
        """
        encoded = msgspec.json.encode(body | {"model": self.model})
        sent = time.perf_counter() if due is None else due
        return read_reply(sent, await self.endpoint.request("POST", "/v1/completions", encoded), body["max_tokens"])

    async def measure(
        self, workload: Workload, seed: str, on_reply: Callable[[], None] = lambda: None, limit: float | None = None
    ) -> Figures:
        """Runs a workload. Raises TimeoutError once the timed part has taken `limit` seconds."""
        bodies = workload.bodies(seed)
        for primer in workload.primers(bodies):
            await self.complete(primer)
        slots = asyncio.Semaphore(workload.clients)

        async def send(place: int) -> TimedReply:
            if workload.rate:
                due = started + place / workload.rate
                while (early := due - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                reply = await self.complete(bodies[place], due)
            else:
                async with slots:
                    reply = await self.complete(bodies[place])
            on_reply()
            return reply

        started = time.perf_counter()
        try:
            async with asyncio.timeout(limit), asyncio.TaskGroup() as group:
                tasks = [group.create_task(send(place)) for place in range(len(bodies))]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        seconds = time.perf_counter() - started
        return Figures.of([task.result() for task in tasks], workload.counted_tokens(), seconds)


@contextlib.contextmanager
def progress(name: str, requests: int) -> Iterator[Callable[[], None]]:
    """Shows a progress bar, and gives the function to call after each reply. A log gets one line instead."""
    console = Console(stderr=True)
    if not console.is_interactive:
        print(f"{name}: {requests} requests", file=sys.stderr, flush=True)
        yield lambda: None
        return
    columns = (name, BarColumn(), MofNCompleteColumn(), "requests", TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=1) as bar:  # drawing takes time from the server
        task = bar.add_task(name, total=requests)
        yield lambda: bar.advance(task)
