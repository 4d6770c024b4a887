"""`python -m tests.server.store.killed_runner FOLDER SEED`: runs batches in processes that are killed at random.

It forks, so that a start takes milliseconds. It prints each batch's status at each kill, and then its files' lines.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from config.settings import Settings
from server.errors import ApiError
from server.inference.reply import ValueReply
from server.jobs.batches import Batches
from server.store.files import Files
from server.store.records import open_records
from tests.e2e.batching import TEXT, jsonl

LINES = 150


def responding(answer):
    """Makes of `answer(body, caller)`, which returns a reply's value or raises, what batches send their lines to."""

    @contextlib.asynccontextmanager
    async def respond(data, caller):
        yield ValueReply(await answer(json.loads(data), caller))

    return respond


async def echo(body, _caller):
    """Refuses every seventh."""
    await asyncio.sleep(random.random() / 500)
    if body["number"] % 7 == 0:
        raise ApiError(400, json.dumps(body))
    return body


async def upload(files, bodies, owner=""):
    async with files.draft(owner) as draft:
        await draft.write(jsonl(bodies))
        await files.keep(draft, await draft.finish("in.jsonl", "batch", None))
    return draft.id


async def upload_and_create(files, batches, bodies):
    return await batches.create("", await upload(files, bodies), TEXT, None, None)


async def serve(settings, cancels, only_look):
    with open_records(settings) as records:
        files = Files(Path(settings.data_dir, "files"), records, settings.file_store_bytes)
        batches = Batches(responding(echo), settings, records, files)
        found = await batches.records.page("", None, 9)
        if only_look:
            print(json.dumps([report(batch, files) for batch in found]), flush=True)
            return
        batches.start()
        bodies = [{"number": number, "prompt": f"{number % 5}" * 9000} for number in range(LINES)]
        batch = found[0] if found else await upload_and_create(files, batches, bodies)
        while not (batch := await batches.records.get("", batch.id)).ended:
            if cancels and batch.status == "in_progress" and batch.request_counts.completed > LINES / 4:
                await asyncio.gather(batches.cancel("", batch.id), return_exceptions=True)
            await asyncio.sleep(0.002)


def report(batch, files):
    contents = [files.path(each).read_text() if each else "" for each in (batch.output_file_id, batch.error_file_id)]
    ids = [[json.loads(line)["custom_id"] for line in content.splitlines()] for content in contents]
    counts = [batch.request_counts.completed, batch.request_counts.failed]
    return {"status": batch.status, "ids": ids, "counts": counts, "files": len(list(files.path("").glob("*")))}


def in_child(work, seconds=None):
    """Whether it ended by itself."""
    if not (pid := os.fork()):
        asyncio.run(work())
        os._exit(0)
    if seconds:
        time.sleep(seconds)
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return not status


if __name__ == "__main__":
    rng = random.Random(sys.argv[2])
    for number in range(10):
        settings, longest = Settings(data_dir=f"{sys.argv[1]}/{number}", max_num_seqs=4), 0.02
        while not in_child(lambda: serve(settings, number % 2, False), rng.uniform(0.002, longest)):  # noqa: B023
            in_child(lambda: serve(settings, False, True))  # noqa: B023
            longest *= 1.08  # so that a slow machine also gets to the end
        in_child(lambda: serve(settings, False, True))  # noqa: B023
        print("ended", flush=True)
