"""Keeps every batch that has not ended going. Each key's run one after another, and different keys' side by side."""

import asyncio
import contextlib
import time
import uuid

import structlog
from starlette.types import ASGIApp

from config.settings import Settings
from server.background import is_set_within, spawn
from server.errors import ApiError
from server.jobs.batch_lines import Shared
from server.jobs.batch_run import BatchRun
from server.store.batch import BatchEndpoint, BatchJob, BatchUsage, LineError, LineErrors, RequestCounts
from server.store.batches import BatchRecords
from server.store.files import Files
from server.store.records import DiskError, Records

log = structlog.get_logger()

WINDOW_SECONDS = 24 * 3600
_RETRY_SECONDS = 5
_MOST_BEGUN = 8  # of one key's batches, since each keeps the list of its lines in memory


class Batches:
    def __init__(self, app: ASGIApp, settings: Settings, records: Records, files: Files) -> None:
        self.records, self._files, self._owners = BatchRecords(records, files), files, settings.owners
        self._shared = Shared(app, settings, files)
        self._runs: dict[BatchRun, asyncio.Task[None]] = {}  # the oldest first
        self._found = self.records.unended()

    def start(self) -> None:
        """Those of a key that the server no longer has wait for it."""
        tenants = {owner: tenant for tenant, owner in self._owners.items()}
        for owner, batch_id in self._found:
            if owner in tenants:
                log.info("batch_resumed", message=f"Carrying on with {batch_id}.", batch=batch_id)
                self._begin(tenants[owner], batch_id)

    async def stop(self) -> None:
        """Requests under way are run again after the next start."""
        self._shared.stopping.set()
        for run in self._runs:
            run.interrupted.set()
        if self._runs:
            _, slow = await asyncio.wait(self._runs.values(), timeout=1)
            for task in slow:
                task.cancel()

    async def create(
        self, tenant: str, file_id: str, endpoint: BatchEndpoint, metadata: dict[str, str] | None, seconds: int | None
    ) -> BatchJob:
        """`seconds` is the life of its output files."""
        now, owner = int(time.time()), self._owners[tenant]
        times = now, now + WINDOW_SECONDS
        batch = BatchJob(
            f"batch_{uuid.uuid4().hex}", endpoint, file_id, "24h", metadata, *times, RequestCounts(), BatchUsage()
        )
        await self.records.create(owner, batch, seconds)
        self._begin(tenant, batch.id)
        return batch

    async def cancel(self, tenant: str, batch_id: str) -> BatchJob:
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
        if not self._shared.stopping.is_set():
            record = self.records.of(self._owners[tenant], batch_id)
            run = BatchRun(self._shared, record, tenant, lambda: self._pass_turn(tenant))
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
        try:
            while True:
                with contextlib.suppress(DiskError):
                    try:
                        await run.advance()
                    except OSError as error:
                        raise DiskError(error) from None
                    break
                if await is_set_within(self._shared.stopping, _RETRY_SECONDS):
                    break
            with contextlib.suppress(DiskError):
                await self._files.sweep()  # its input may have been deleted meanwhile
        finally:
            del self._runs[run]
            self._pass_turn(run.tenant)

    def _give_up(self, run: BatchRun, reason: str) -> None:
        """Its results so far stay in the records, and the next start takes it up again."""

        def note(batch: BatchJob) -> None:
            batch.errors = LineErrors([LineError("server_error", f"{reason} The batch goes on after a restart.")])

        async def tell() -> None:
            await run.record.change(note)

        spawn("batch failure", tell(), lambda _: None)
