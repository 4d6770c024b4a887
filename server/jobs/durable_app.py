"""A served app with a data folder: what it keeps there, and the work that goes on from one start to the next."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from cache.disk.files import blocks_folder, delete_blocks
from server.background import in_thread, spawn
from server.errors import ApiError
from server.http.served_app import HostedApp
from server.jobs.background_responses import BackgroundResponses
from server.jobs.batches import Batches
from server.store.files import Files
from server.store.records import DiskError, Records
from server.store.responses import DiskStores
from server.store.usage import Accounts, UsageLedger

_DURABLE = "octavo.durable"
_SECONDS_BETWEEN_SWEEPS = 60
_SECONDS_BETWEEN_OPENINGS = 5  # of records that cannot be written


class DurableApp(HostedApp):
    def __init__(self, inner: HostedApp, records: Records, responses: DiskStores, accounts: Accounts) -> None:
        super().__init__(inner, settings := inner.settings)
        assert settings.data_dir
        self._inner, self._records, self._data_dir = inner, records, settings.data_dir
        self.responses = responses
        self.owners = settings.owners
        self.files = Files(Path(settings.data_dir, "files"), records, settings.file_store_bytes)
        self.usage = UsageLedger(records, self.owners, accounts)
        self.batches = Batches(self, settings, records, self.files)
        self.background = BackgroundResponses(self, settings, responses)
        self._upkeep: asyncio.Task[None] | None = None

    @property
    def failure(self) -> str | None:
        return self._inner.failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_DURABLE] = self
        await self._inner(scope, receive, send)

    async def start(self) -> None:
        await self._inner.start()
        if self._records.writable:
            self.batches.start()
        self.background.start()
        self._upkeep = spawn("upkeep", self._keep_up(), lambda _: None)

    async def drain(self, hurry: Callable[[], bool] = lambda: False) -> None:
        try:
            await asyncio.gather(self.batches.stop(), self.background.stop())
            await self._inner.drain(hurry)
        finally:
            if self._upkeep:
                self._upkeep.cancel()
            await self._records.reopen()
            await self._flush()

    async def delete_blocks(self, model: str | None = None) -> None:
        """Of one among several models, or of all that this folder has ever had."""
        try:
            await in_thread(delete_blocks, blocks_folder(self._data_dir, model))
        except OSError as error:
            message = f"The cache in memory is empty, but the one on disk cannot be deleted: {error.strerror}."
            raise ApiError(507, message, code="data_dir_failing") from None

    async def _keep_up(self) -> None:
        if not self._records.writable:
            await self._wait_for_disk()
            self.batches.start()
        for second in itertools.count():
            await self._flush()
            if second % _SECONDS_BETWEEN_SWEEPS == 0:
                for sweep in (self.files.sweep, self.responses.sweep):
                    with contextlib.suppress(DiskError):
                        await sweep()
            await asyncio.sleep(1)

    async def _wait_for_disk(self) -> None:
        """Returns once a folder that was full or read-only at the start can be written."""
        while not self._records.writable:
            await asyncio.sleep(_SECONDS_BETWEEN_OPENINGS)
            await self._records.reopen()

    async def _flush(self) -> None:
        for flush in (self.responses.flush, self.usage.flush):
            with contextlib.suppress(DiskError):
                await flush()


def durable_of(request: Request) -> DurableApp | None:
    return request.scope.get(_DURABLE)


def needs_durable(request: Request, what: str, param: str | None = None) -> DurableApp:
    if durable := durable_of(request):
        return durable
    message = f"{what} are kept on disk, and this server has no folder for that. Start `octavo serve` with --data-dir."
    raise ApiError(400, message, param, "unsupported_parameter" if param else "data_dir_not_set")
