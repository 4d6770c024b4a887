"""Takes one batch from wherever its record stands to its end. Each stage can be cut off, and begun again."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

import structlog
from msgspec import UNSET

from config.sizes import format_size
from server.background import first_set, in_thread
from server.jobs.batch_input import BatchInput, Line, LineGroup, Validation, converted_input
from server.jobs.batch_lines import BatchContext, BatchTurn, LineRunner
from server.jobs.batch_output import ResultFiles, reserved_bytes, unanswered
from server.store.batch import BatchJob, Ending, LineError
from server.store.batches import BatchRecord

log = structlog.get_logger()

# A validated file is read again without a limit. If max-body-bytes has been lowered since, only the large lines fail.
_ANY_BODY_BYTES = 1 << 40


class BatchRun:
    """One batch that has not ended: it validates the input, runs the lines, and writes the files."""

    def __init__(self, context: BatchContext, record: BatchRecord, tenant: str, pass_turn: Callable[[], None]) -> None:
        self.record = record
        self.tenant = tenant
        self.interrupted = asyncio.Event()  # by a cancellation, a full quota, its window's end, or the server's
        self.turn = BatchTurn(pass_turn)
        self._context = context
        self._halted = False  # the quota is full, or the input has gone

    async def advance(self) -> None:
        """Takes the batch to its end. It returns earlier only if the server is stopping."""
        context = self._context
        batch = await self.record.get()
        path = context.files.path(batch.input_file_id)
        converted = None
        if not batch.request_counts.total:
            await self._validate(BatchInput(path, batch.endpoint, context.settings.max_body_bytes))
        else:
            converted = await in_thread(converted_input, path)
            if batch.errors:  # why it last waited
                await self.record.change(_clear_errors)
        batch = await self.record.get()
        source = BatchInput(path, batch.endpoint, _ANY_BODY_BYTES, converted)
        if batch.status == "in_progress" and time.time() < batch.expires_at:
            timer = asyncio.get_running_loop().call_later(batch.expires_at - time.time(), self.interrupted.set)
            try:
                await first_set(self.turn.granted, self.interrupted)
                if not self.interrupted.is_set():
                    await self._run(batch, source)
            finally:
                timer.cancel()
        if not (context.stopping.is_set() or batch.ended):
            await self._finalize(source)

    async def _groups(self, source: BatchInput) -> AsyncIterator[LineGroup]:
        """Reads the input in turns with other keys. The caller holds its key's `reading_file`."""
        groups = source.groups()
        while True:
            async with self._context.reading_group:
                group = await in_thread(next, groups, None)
            if group is None:
                return
            yield group

    async def _validate(self, source: BatchInput) -> None:
        """Checks the whole input, and then either begins the batch or fails it."""
        validation = Validation()
        reserved = 0
        async with self._context.reading_file[self.tenant]:
            async for group in self._groups(source):
                validation.add(group)
                reserved += sum(reserved_bytes(line) for line in group if isinstance(line, Line))
                if validation.is_over:
                    break
        if validation.errors:
            await self._end("failed", validation.errors)
        elif not await self.record.begin(validation.requests, reserved):
            message = (
                f"The results of {validation.requests} requests need at least {format_size(reserved)}, which this "
                f"key's quota of {format_size(self._context.files.quota)} (file-store-bytes) does not leave. "
                "Delete some files."
            )
            await self._end("failed", [LineError("file_quota_exceeded", message)])

    async def _run(self, batch: BatchJob, source: BatchInput) -> None:
        """Runs the lines that have no result yet."""
        answered = await self.record.answered()
        lines: list[Line] = []
        async with self._context.reading_file[self.tenant]:
            async for group in self._groups(source):
                lines += [line for line in group if isinstance(line, Line) and line.number not in answered]
                if self.interrupted.is_set():
                    return
        runner = LineRunner(
            context=self._context,
            record=self.record,
            tenant=self.tenant,
            endpoint=batch.endpoint,
            source=source,
            turn=self.turn,
            interrupted=self.interrupted,
            halt=self._halt,
        )
        await runner.run(lines)

    def _halt(self) -> None:
        """Interrupts the batch because it cannot go on, unless something else has interrupted it first."""
        if not self.interrupted.is_set():
            self._halted = True
        self.interrupted.set()

    async def _finalize(self, source: BatchInput) -> None:
        """Writes the output and error files, and ends the batch."""

        def begin(batch: BatchJob) -> None:
            batch.errors = UNSET
            if batch.status == "in_progress":
                is_late = self.interrupted.is_set() or time.time() >= batch.expires_at
                batch.enter("finalizing", time.time())
                if is_late and not self._halted and _has_unanswered(batch):
                    batch.expired_at = int(time.time())

        batch = await self.record.change(begin)
        ending = _ending_of(batch)
        files = ResultFiles(self._context.files, self.record, await self.record.written())
        errors = await self._write_unanswered(source, files, ending) if _has_unanswered(batch) else []
        await files.write_remaining_results()
        await self._end("failed" if errors else ending, errors[:1])

    async def _write_unanswered(self, source: BatchInput, files: ResultFiles, ending: Ending) -> list[LineError]:
        """Lists the lines that have no result in the error file. It gives what keeps the input from being read."""
        errors: list[LineError] = []
        async with self._context.reading_file[self.tenant]:
            answered = await self.record.answered()
            last_written = files.written.line
            async for group in self._groups(source):
                errors += [line for line in group if isinstance(line, LineError)]
                lines = [line for line in group if isinstance(line, Line) and line.number > last_written]
                await files.write_among_results(
                    [unanswered(line, ending) for line in lines if line.number not in answered]
                )
        return errors

    async def _end(self, ending: Ending, errors: list[LineError]) -> None:
        """Records how the batch has ended, and logs it."""

        def end(batch: BatchJob) -> None:
            batch.enter("cancelled" if batch.status == "cancelling" else ending, time.time())

        batch = await self.record.end(end, errors)
        counts = batch.request_counts
        outcome = f"{counts.completed} of its {counts.total} requests succeeded."
        if errors:
            outcome = errors[0].message if errors[0].line is None else "Its input file has errors."
        fields = {"batch": batch.id, "status": batch.status, "completed": counts.completed, "failed": counts.failed}
        if self.tenant:
            fields["key"] = self.tenant
        log.info("batch_ended", message=f"{batch.id} is {batch.status}. {outcome}", **fields)


def _ending_of(batch: BatchJob) -> Ending:
    """How a batch that is writing its files is going to end."""
    if batch.status == "cancelling":
        return "cancelled"
    return "expired" if batch.expired_at else "completed"


def _clear_errors(batch: BatchJob) -> None:
    batch.errors = UNSET


def _has_unanswered(batch: BatchJob) -> bool:
    counts = batch.request_counts
    return counts.completed + counts.failed < counts.total
