"""Takes one batch from wherever its record stands to its end. Each stage can be cut off, and begun again."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import structlog
from msgspec import UNSET
from starlette.types import ASGIApp

from config.settings import Settings
from server.background import first_set, in_thread
from server.http.scope import OwnCall
from server.jobs.batch_input import BatchInput
from server.jobs.batch_output import answered, new_request_id, unanswered
from server.jobs.own_call import Call
from server.store.batch import Batch, Ending, LineError, LineErrors
from server.store.batches import BatchRecord, Line
from server.store.files import Draft, File, Files

log = structlog.get_logger()

_UNRUN = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request had ended."),
    "expired": ("batch_expired", "This request had not ended when the batch's completion window did."),
    "completed": ("file_quota_exceeded", "The results so far had filled this key's quota of files (file-store-bytes)."),
}


@dataclass(frozen=True)
class Shared:
    """By all runs."""

    app: ASGIApp
    settings: Settings
    files: Files
    reading: asyncio.Lock  # one input file at a time, which bounds the memory
    stopping: asyncio.Event


class BatchRun:
    def __init__(self, shared: Shared, record: BatchRecord, tenant: str) -> None:
        self.record, self.tenant = record, tenant
        self.interrupted = asyncio.Event()  # by a cancellation, its window's end, or the server's
        self.turn = asyncio.Event()  # its key's earlier batches have ended
        self._shared = shared
        self._room = 0  # for further results

    async def advance(self) -> None:
        """Returns early only if the server is stopping."""
        shared, batch = self._shared, await self.record.get()
        source = BatchInput(shared.files.path(batch.input_file_id), batch.endpoint, shared.settings.max_body_bytes)
        if not batch.request_counts.total and (batch := await self._validate(source)).ended:
            return
        if batch.status == "in_progress" and time.time() < batch.expires_at:
            timer = asyncio.get_running_loop().call_later(batch.expires_at - time.time(), self.interrupted.set)
            try:
                await first_set(self.turn, self.interrupted)
                if not self.interrupted.is_set() and await self._load(source):
                    await self._run(batch)
            finally:
                timer.cancel()
        if not shared.stopping.is_set() and not (await self.record.get()).ended and await self._load(source):
            await self._finalize()

    async def _validate(self, source: BatchInput) -> Batch:
        async with self._shared.reading:
            total, errors = await in_thread(source.check)
        if errors:
            return await self._fail(errors)

        def begin(batch: Batch) -> None:
            batch.request_counts.total = total
            if batch.status == "validating":
                batch.enter("in_progress", time.time())

        return await self.record.change(begin)

    async def _load(self, source: BatchInput) -> bool:
        """Copies the lines into the records, where they can be sorted. A lower limit since may fail the batch."""
        if await self.record.is_loaded():
            return True
        async with self._shared.reading:
            chunks = source.chunks()
            while chunk := await in_thread(next, chunks, []):
                if errors := [line for line in chunk if isinstance(line, LineError)]:
                    await self._fail(errors[:1])
                    return False
                await self.record.load([line for line in chunk if isinstance(line, Line)])
        await self.record.load([])
        return True

    async def _run(self, batch: Batch) -> None:
        """Twice the seats are under way, so that the worker always has the next one waiting."""
        settings, record = self._shared.settings, self.record
        self._room = await self._shared.files.room(record.owner) - await record.result_bytes()
        under_way: dict[asyncio.Task[None], int] = {}  # with the size of each body

        async def wait_for_one() -> None:
            for task in (await asyncio.wait(under_way, return_when=asyncio.FIRST_COMPLETED))[0]:
                del under_way[task]
                task.result()

        try:
            line = None
            while self._goes_on and (lines := await record.requests(after=line)):
                for line in lines:
                    size = len(line.body)
                    while under_way and (
                        len(under_way) >= 2 * settings.max_num_seqs
                        or sum(under_way.values()) + size > settings.max_body_bytes
                    ):
                        await wait_for_one()
                    if self._goes_on:
                        under_way[asyncio.create_task(self._answer(batch, line))] = size
            while under_way:
                await wait_for_one()
        finally:
            await asyncio.gather(*under_way, return_exceptions=True)

    @property
    def _goes_on(self) -> bool:
        return self._room > 0 and not self.interrupted.is_set()

    async def _answer(self, batch: Batch, line: Line) -> None:
        caller, request_id = OwnCall(self.tenant, batch=True), new_request_id()
        answer = await Call(self._shared.app, caller, batch.endpoint, line.body, request_id, self.interrupted).answer()
        if answer.status == 200 or not self.interrupted.is_set():
            result = answered(line, request_id, answer)
            self._room -= len(result.line)
            await self.record.settle([result])

    async def _finalize(self) -> None:
        def begin(batch: Batch) -> None:
            if batch.status == "in_progress":
                counts, late = batch.request_counts, self.interrupted.is_set() or time.time() >= batch.expires_at
                batch.enter("finalizing", time.time())
                if late and counts.completed + counts.failed < counts.total:
                    batch.expired_at = int(time.time())

        batch = await self.record.change(begin)
        ending: Ending = "cancelled" if batch.status == "cancelling" else "expired" if batch.expired_at else "completed"
        while lines := await self.record.requests(after=None):
            await self.record.settle([unanswered(line, *_UNRUN[ending]) for line in lines])
        async with contextlib.AsyncExitStack() as stack:
            drafts = [await stack.enter_async_context(self._shared.files.draft(self.record.owner)) for _ in range(2)]
            output, errors = [
                await self._write(draft, failed) for draft, failed in zip(drafts, (False, True), strict=True)
            ]

            def end(batch: Batch) -> None:
                batch.output_file_id, batch.error_file_id = (
                    file.id if file.bytes else UNSET for file in (output, errors)
                )
                batch.errors = UNSET
                batch.enter(ending, time.time())

            files = [(draft, file) for draft, file in zip(drafts, (output, errors), strict=True) if file.bytes]
            self._log_end(await self.record.end(end, files))

    async def _write(self, draft: Draft, failed: bool) -> File:
        after = 0
        while results := await self.record.results(failed, after):
            await draft.write(b"".join(line for _, line in results))
            after = results[-1][0]
        name = f"{self.record.id}_{'error' if failed else 'output'}.jsonl"
        return await draft.finish(name, "batch_output", await self.record.output_seconds())

    async def _fail(self, errors: list[LineError]) -> Batch:
        def fail(batch: Batch) -> None:
            batch.errors = LineErrors(errors)
            batch.enter("cancelled" if batch.status == "cancelling" else "failed", time.time())

        self._log_end(batch := await self.record.end(fail))
        return batch

    def _log_end(self, batch: Batch) -> None:
        counts = batch.request_counts
        outcome = f"{counts.completed} of its {counts.total} requests succeeded."
        message = f"{batch.id} is {batch.status}. {'Its input file has errors.' if batch.errors else outcome}"
        fields = {"batch": batch.id, "status": batch.status, "completed": counts.completed, "failed": counts.failed}
        log.info("batch_ended", message=message, **fields, **({"key": self.tenant} if self.tenant else {}))
