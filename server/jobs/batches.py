"""Keeps every batch that has not ended going. Each key's run one after another, and different keys' side by side."""

import asyncio
import contextlib
import time
import uuid

import structlog

from config.settings import Settings
from server.background import is_set_within, spawn
from server.errors import ApiError
from server.jobs.batch_lines import BatchContext, RespondToLine
from server.jobs.batch_run import BatchRun
from server.store.batch import BatchEndpoint, BatchJob, BatchUsage, LineError, LineErrors, RequestCounts
from server.store.batches import BatchRecords
from server.store.files import Files
from server.store.records import DiskError, Records

log = structlog.get_logger()

COMPLETION_WINDOW_SECONDS = 24 * 3600
_RETRY_SECONDS = 5
_MOST_BEGUN = 8  # of one key's batches, since each keeps the list of its lines in memory


class Batches:
    """Creates and cancels batches, and has a `BatchRun` take each to its end."""

    def __init__(self, respond: RespondToLine, settings: Settings, records: Records, files: Files) -> None:
        self.records = BatchRecords(records, files)
        self._files = files
        self._owners = settings.owners
        self._context = BatchContext(respond, settings, files)
        self._runs: dict[BatchRun, asyncio.Task[None]] = {}  # the oldest first
        self._found = self.records.unended()

    def start(self) -> None:
        """Resumes the batches that an earlier server left. Those of a key that this one does not have wait for it."""
        tenants = {owner: tenant for tenant, owner in self._owners.items()}
        for owner, batch_id in self._found:
            if owner in tenants:
                log.info("batch_resumed", message=f"Carrying on with {batch_id}.", batch=batch_id)
                self._begin(tenants[owner], batch_id)

    async def stop(self) -> None:
        """Interrupts every batch. The requests under way are run again after the next start."""
        self._context.stopping.set()
        for run in self._runs:
            run.interrupted.set()
        if self._runs:
            _, slow = await asyncio.wait(self._runs.values(), timeout=1)
            for task in slow:
                task.cancel()

    async def create(
        self, tenant: str, file_id: str, endpoint: BatchEndpoint, metadata: dict[str, str] | None, seconds: int | None
    ) -> BatchJob:
        """Records a new batch, and begins it. `seconds` is the life of its output files."""
        now = int(time.time())
        batch = BatchJob(
            id=f"batch_{uuid.uuid4().hex}",
            endpoint=endpoint,
            input_file_id=file_id,
            completion_window="24h",
            metadata=metadata,
            created_at=now,
            expires_at=now + COMPLETION_WINDOW_SECONDS,
            request_counts=RequestCounts(),
            usage=BatchUsage(),
        )
        await self.records.create(self._owners[tenant], batch, seconds)
        self._begin(tenant, batch.id)
        return batch

    async def cancel(self, tenant: str, batch_id: str) -> BatchJob:
        """Interrupts a batch, which then writes its files. It returns the batch as it stands."""

        def cancel(batch: BatchJob) -> None:
            if batch.status in ("validating", "in_progress"):
                batch.enter("cancelling", time.time())
            elif batch.status not in ("cancelling", "cancelled"):
                raise ApiError(400, f"The batch is {batch.status}, so it cannot be cancelled.", code="batch_ended")

        batch = await self.records.of(self._owners[tenant], batch_id).change(cancel)
        for run in self._runs:
            if run.record.id == batch_id:
                run.interrupted.set()
        return batch

    def _begin(self, tenant: str, batch_id: str) -> None:
        if not self._context.stopping.is_set():
            record = self.records.of(self._owners[tenant], batch_id)
            run = BatchRun(self._context, record, tenant, lambda: self._pass_turn(tenant))
            self._runs[run] = spawn("batch", self._see_through(run), lambda why: self._give_up(run, why))
            self._pass_turn(tenant)

    def _pass_turn(self, tenant: str) -> None:
        """Gives the turn to the key's oldest batch, and on to the next for as long as they only wait for a model."""
        has_turn = True
        for run in [run for run in self._runs if run.tenant == tenant][:_MOST_BEGUN]:
            if has_turn:
                run.turn.granted.set()
            else:
                run.turn.granted.clear()
            has_turn = has_turn and run.turn.is_unused

    async def _see_through(self, run: BatchRun) -> None:
        """Advances a batch until it has ended or the server stops. While the disk fails, it keeps trying."""
        try:
            while True:
                with contextlib.suppress(DiskError):
                    await _advance(run)
                    break
                if await is_set_within(self._context.stopping, _RETRY_SECONDS):
                    break
            with contextlib.suppress(DiskError):
                await self._files.sweep()  # its input may have been deleted meanwhile
        finally:
            del self._runs[run]
            self._pass_turn(run.tenant)

    def _give_up(self, run: BatchRun, reason: str) -> None:
        """Notes an internal error in a batch. Its results so far stay in the records, for the next start."""

        def note(batch: BatchJob) -> None:
            batch.errors = LineErrors([LineError("server_error", f"{reason} The batch goes on after a restart.")])

        async def tell() -> None:
            await run.record.change(note)

        spawn("batch failure", tell(), lambda _: None)


async def _advance(run: BatchRun) -> None:
    """Advances a batch, and reports a failure of its files as one of the data folder."""
    try:
        await run.advance()
    except OSError as error:
        raise DiskError(error) from None
