"""Runs the lines of one batch, a bounded number at a time, and keeps their results."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec import UNSET

from config.settings import Settings
from server.background import first_set, in_thread
from server.errors import ApiError
from server.inference.api_caller import ApiCaller
from server.inference.models import PendingReply
from server.jobs.batch_input import BatchInput, Line
from server.jobs.batch_output import answered, new_request_id, refused, reserved_bytes
from server.jobs.outages import Outages, RetriedRequest
from server.store.batch import BatchJob, LineError, LineErrors
from server.store.batches import BatchRecord
from server.store.files import Files

RespondToLine = Callable[[bytes, ApiCaller], PendingReply]  # answers the body of one line

_MOST_REASON_CHARACTERS = 500


@dataclass(frozen=True)
class BatchContext:
    """What the runs of all batches have in common."""

    respond: RespondToLine
    settings: Settings
    files: Files
    outages: Outages = field(default_factory=Outages)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    # A key reads one input file at a time, and the keys take turns, a group of lines each.
    reading_file: defaultdict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    reading_group: asyncio.Lock = field(default_factory=asyncio.Lock)


class BatchTurn:
    """Whether a batch may start lines. The batches of one key take turns, the oldest first."""

    def __init__(self, on_change: Callable[[], object]) -> None:
        self.granted = asyncio.Event()
        self.is_unused = False  # all the lines that are left wait for a model, so a later batch may run
        self._on_change = on_change

    def set_unused(self, is_unused: bool) -> None:
        """Says whether a later batch may have the turn meanwhile."""
        if is_unused != self.is_unused:
            self.is_unused = is_unused
            self._on_change()


@dataclass(eq=False, kw_only=True)
class LineRunner:
    """Runs the lines a model at a time. Those of a model that is unavailable wait, and the others pass them."""

    context: BatchContext
    record: BatchRecord
    tenant: str
    endpoint: str
    source: BatchInput
    turn: BatchTurn
    interrupted: asyncio.Event
    halt: Callable[[], object]  # interrupts the batch, because it cannot go on
    _pending: dict[str, deque[Line]] = field(default_factory=dict)  # by model; none is empty
    _under_way: dict[Line, asyncio.Task[None]] = field(default_factory=dict)
    _waiting: dict[Line, str] = field(default_factory=dict)  # those under way that wait for their model, and why
    _reason: str | None = None  # for waiting, as the record has it
    _changed: asyncio.Event = field(default_factory=asyncio.Event)
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock)  # one body at a time, so that lines keep their order

    async def run(self, lines: list[Line]) -> None:
        """Returns when each line has its result, or when the batch has been interrupted and none is under way."""
        for line in sorted(lines, key=lambda line: line.rank):
            self._pending.setdefault(line.model, deque()).append(line)
        try:
            while (self._pending or self._under_way) and not self.interrupted.is_set():
                self._changed.clear()
                self._start_lines()
                events = [self._changed, self.interrupted]
                if not self.turn.granted.is_set():
                    events.append(self.turn.granted)
                await self._report_waiting()
                await first_set(*events)
                self._collect()
        finally:
            await asyncio.gather(*self._under_way.values(), return_exceptions=True)
            self.turn.set_unused(False)
        self._collect()

    def _start_lines(self) -> None:
        """Starts lines until twice the slots are under way, so that the worker always has the next one waiting."""
        settings = self.context.settings
        unavailable = {line.model for line in self._waiting}
        sizes = [line.size for line in self._under_way if line not in self._waiting]
        while line := self._next_line(unavailable):
            is_full = len(sizes) >= 2 * settings.max_num_seqs or sum(sizes) + line.size > settings.max_body_bytes
            if (sizes and is_full) or not self.turn.granted.is_set():
                break
            self._pending[line.model].popleft()
            if not self._pending[line.model]:
                del self._pending[line.model]
            task = asyncio.create_task(self._answer(line))
            self._under_way[line] = task
            task.add_done_callback(lambda _: self._changed.set())
            sizes.append(line.size)
        self.turn.set_unused(line is None and not sizes)

    def _next_line(self, unavailable: set[str]) -> Line | None:
        """The first pending line whose model is not among the unavailable ones."""
        return next((lines[0] for model, lines in self._pending.items() if model not in unavailable), None)

    def _collect(self) -> None:
        """Forgets the lines that have ended, and raises what any of them did."""
        for line in [line for line, task in self._under_way.items() if task.done()]:
            self._waiting.pop(line, None)
            self._under_way.pop(line).result()

    async def _report_waiting(self) -> None:
        """Keeps the batch's `errors` saying why lines wait, for as long as any do."""
        reason = next(reversed(self._waiting.values()), None)

        def report(batch: BatchJob) -> None:
            batch.errors = UNSET
            if reason:
                message = f"The batch waits for its model, and tries again. {reason[:_MOST_REASON_CHARACTERS]}"
                batch.errors = LineErrors([LineError("model_unavailable", message)])

        if reason != self._reason:
            await self.record.change(report)
            self._reason = reason

    async def _answer(self, line: Line) -> None:
        """Runs one line, and puts its result into the records. An interrupted line has none."""

        def on_wait(reason: str | None) -> None:
            self._waiting.pop(line, None)
            if reason is not None:
                self._waiting[line] = reason
            self._changed.set()

        async with self._reading:
            body = await in_thread(self.source.body, line)
        if body is None:
            self.halt()
        if body is None or self.interrupted.is_set():
            return
        request = RetriedRequest(
            respond=partial(self.context.respond, body),
            request_id=new_request_id(),
            tenant=self.tenant,
            kind="batch",
            path=self.endpoint,
            interrupted=self.interrupted,
            outage=self.context.outages.of(self.tenant, line.model),
            on_wait=on_wait,
        )
        try:
            result = await request.run(partial(answered, line, request.request_id))
        except ApiError as error:
            if self.interrupted.is_set():
                return
            result = refused(line, request.request_id, error)
        if not await self.record.settle(result, reserved_bytes(line)):
            self.halt()
