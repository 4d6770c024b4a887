"""Batches in a real data folder, whose lines are only echoed."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

from config.settings import Settings
from server.jobs.batches import Batches
from server.store.files import Files
from server.store.records import open_records
from tests.server.store.killed_runner import LINES, echo, report, responding, upload_and_create


def test_after_kills_at_many_random_moments_each_custom_id_appears_exactly_once(tmp_path):
    command = [sys.executable, "-m", "tests.server.store.killed_runner", tmp_path, "0"]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    histories = [
        [batch for line in text.splitlines() if line.startswith("[") for batch in json.loads(line)]
        for text in run.stdout.split("\nended\n")[:-1]
    ]
    assert len(histories) == 10 and sum(map(len, histories)) > 50
    for *earlier, last in histories:
        output, errors = last["ids"]
        assert sorted(output + errors) == sorted(f"r{number}" for number in range(LINES))
        assert [len(output), len(errors)] == last["counts"] and all(int(each[1:]) % 7 for each in output)
        assert last["status"] == "cancelled" or len(output) == 128
        assert (done := [batch["counts"][0] for batch in [*earlier, last]]) == sorted(done)
    assert {history[-1]["status"] for history in histories} == {"completed", "cancelled"}


def run_batch(folder, answer, bodies, **settings):
    """The batch at its end, and the lines of its error file."""

    async def run():
        with open_records(own := Settings(data_dir=str(folder), max_num_seqs=1, **settings)) as records:
            files = Files(folder / "files", records, own.file_store_bytes)
            batches = Batches(responding(answer), own, records, files)
            batch = await upload_and_create(files, batches, bodies)
            while not (batch := await batches.records.get("", batch.id)).ended:
                await asyncio.sleep(0.005)
            errors = files.path(batch.error_file_id).read_text().splitlines() if batch.error_file_id else []
            await batches.stop()
            return report(batch, files), list(map(json.loads, errors))

    return asyncio.run(run())


def test_at_its_windows_end_a_batch_keeps_its_results_and_lists_the_rest_as_expired(tmp_path, monkeypatch):
    async def stuck_on_the_last(body, caller):
        if body["number"] == 3:
            raise await caller.leaves()
        return {}

    monkeypatch.setattr("server.jobs.batches.COMPLETION_WINDOW_SECONDS", 3)
    batch, [error] = run_batch(tmp_path, stuck_on_the_last, [{"number": number} for number in range(4)])
    assert (batch["status"], batch["ids"]) == ("expired", [["r0", "r1", "r2"], ["r3"]])
    assert (error["response"], error["error"]["code"]) == (None, "batch_expired")


def test_results_that_fill_the_quota_end_the_batch_and_none_is_lost(tmp_path):
    bodies = [{"number": 1, "prompt": "x" * 5000}] * 10
    batch, errors = run_batch(tmp_path, echo, bodies, file_store_bytes=83_000)
    assert batch["counts"] == [3, 7] and len(batch["ids"][0]) == 3
    assert {error["error"]["code"] for error in errors} == {"file_quota_exceeded"}
    assert sum(path.stat().st_size for path in tmp_path.glob("files/*")) <= 83_000
