"""The Ray actor that serves one later stage.

Ray runs its plain methods in one thread, in the order of the worker's calls. Each concurrency group has another.
"""

import gc
import os
import threading
from collections import deque
from typing import Any, NoReturn

import ray
import structlog
from structlog.typing import EventDict

from config.logs import configure_logs
from config.settings import Settings
from engine.execution.stage import Stage
from engine.execution.stage_server import StageServer
from engine.messages import Node
from engine.startup.cluster.node import build_on_node, describe_node, octavo_version
from engine.startup.cluster.shares import Resources
from engine.startup.cluster.stage_files import Source, on_this_node
from engine.startup.stages import StageStart

CONCURRENCY_GROUPS = {"rows": 1, "queries": 1, "log": 1}
_MOST_EVENTS = 1000  # that wait for the worker to take them


def visible_gpu() -> str:
    """The GPU that Ray has given this process, as CUDA_VISIBLE_DEVICES names it."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "")


def gpu_number(stage: int) -> int:
    """The number of this process's GPU on its node, or the stage's own where GPUs go by other names."""
    return int(visible_gpu()) if visible_gpu().isdigit() else stage


class StageActor:
    """A `StageServer` on a node, which hands its rows straight to the next stage's actor."""

    def __init__(self) -> None:
        self._server = StageServer(self._build)
        self._sources: list[Source] = []
        self._next: Any = None  # the next stage's actor
        self._events: deque[EventDict] = deque(maxlen=_MOST_EVENTS)
        self._rows: dict[int, bytes] = {}  # from the actor before this one, by the number of its relay
        self._arrived = threading.Condition()

    def version(self) -> str:
        """Comes first and takes nothing, so that it works between any two versions."""
        return octavo_version()

    def describe(self, fields: dict[str, Any], share: Resources, stage: int) -> tuple[Node, int]:
        """Starts to keep the log's events for the worker, and returns the node's figures and this process's id."""
        settings = Settings.from_wire(fields)
        configure_logs(settings)
        structlog.configure(processors=[structlog.processors.format_exc_info, self._keep_event])
        return describe_node(settings, share, gpu_number(stage)), os.getpid()

    def prepare(self, sources: list[Source], next_actor: Any) -> None:
        """Comes before the order to load."""
        self._sources = sources
        self._next = next_actor

    def obey(self, order: bytes, rows: bytes | int | None) -> bytes:
        """Carries an order out. A number in place of the rows is that of a relay by the actor before this one."""
        return self._server.obey(order, self._take_rows(rows) if isinstance(rows, int) else rows)

    def relay(self, number: int, order: bytes, rows: bytes | int | None) -> None:
        """Carries an order out, and sends the answer to the next stage."""
        self._next.receive_rows.remote(number, self.obey(order, rows))

    @ray.method(concurrency_group="rows")
    def receive_rows(self, number: int, rows: bytes) -> None:
        with self._arrived:
            self._rows[number] = rows
            self._arrived.notify()

    @ray.method(concurrency_group="queries")
    def answer(self, query: bytes) -> bytes:
        return self._server.answer(query)

    @ray.method(concurrency_group="log")
    def take_events(self) -> list[EventDict]:
        """What has been logged here since the last call."""
        return [self._events.popleft() for _ in range(len(self._events))]

    def _take_rows(self, number: int) -> bytes:
        """Waits for a relay's rows, and drops those of any earlier step that the worker has given up."""
        with self._arrived:
            self._arrived.wait_for(lambda: number in self._rows)
            rows = self._rows[number]
            self._rows = {later: each for later, each in self._rows.items() if later > number}
        return rows

    def _build(self, start: StageStart) -> Stage:
        settings = Settings.from_wire(start.settings)
        with on_this_node(settings, start.generator, self._sources) as generator:
            parts = build_on_node(settings, generator, (), start.machine, start.plan, start.stage)
        gc.freeze()  # or each full collection would walk all of torch's objects in the middle of a step
        return parts.stage

    def _keep_event(self, _logger: Any, level: str, event: EventDict) -> NoReturn:
        """A structlog processor that keeps each event in place of writing it."""
        self._events.append({**event, "level": level})
        raise structlog.DropEvent
