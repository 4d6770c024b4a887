"""The batches of a real data folder, run against answers that a test writes."""

import asyncio
import contextlib
import json

from config.settings import Settings
from server.jobs.batches import Batches
from server.store.files import Files
from server.store.records import open_records
from tests.e2e.batching import TEXT
from tests.server.store.killed_runner import responding, upload


class BatchServer:
    def __init__(self, answer, settings, records, folder):
        self.folder, self.records, self.owners = folder, records, settings.owners
        self.files = Files(folder / "files", records, settings.file_store_bytes)
        self.batches = Batches(responding(answer), settings, records, self.files)

    async def upload(self, bodies, tenant=""):
        return await upload(self.files, bodies, self.owners[tenant])

    async def create(self, file_id, tenant=""):
        return await self.batches.create(tenant, file_id, TEXT, None, None)

    async def start(self, bodies, tenant=""):
        return await self.create(await self.upload(bodies, tenant), tenant)

    async def get(self, batch, tenant=""):
        return await self.batches.records.get(self.owners[tenant], batch.id)

    async def until(self, batch, condition, tenant=""):
        async with asyncio.timeout(120):
            while not condition(batch := await self.get(batch, tenant)):
                await asyncio.sleep(0.002)
        return batch

    async def ended(self, batch, tenant=""):
        return await self.until(batch, lambda batch: batch.ended, tenant)

    def lines(self, file_id):
        return [json.loads(line) for line in self.files.path(file_id).read_text().splitlines()] if file_id else []

    async def disk_bytes(self):
        """The size of the files and of the records, taken between two transactions."""

        def measure(connection):
            [pages], [page_bytes] = (connection.execute(f"PRAGMA page_{name}").fetchone() for name in ("count", "size"))
            return pages * page_bytes + sum(path.stat().st_size for path in self.folder.glob("files/*"))

        return await self.records.read(measure)


@contextlib.asynccontextmanager
async def batch_server(folder, answer, **settings):
    with open_records(settings := Settings(data_dir=str(folder), **settings)) as records:
        server = BatchServer(answer, settings, records, folder)
        server.batches.start()
        try:
            yield server
        finally:
            await server.batches.stop()
