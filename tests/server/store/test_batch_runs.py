"""Batches in a real data folder, against an app that only echoes."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from config.settings import Settings
from server.errors import ApiError
from server.http.reply import JsonResponse
from server.jobs.batches import Batches
from server.store.files import Files
from server.store.folder import open_records
from tests.server.store.killed_runner import LINES, echo, report, upload_and_create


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


def run_batch(folder, app, bodies, **settings):
    """The batch at its end, the lines of its error file, and whether the key may then start another."""

    async def run():
        with open_records(own := Settings(data_dir=str(folder), max_num_seqs=1, **settings)) as records:
            batches = Batches(app, own, records, files := Files(folder / "files", records, own.file_store_bytes))
            batch = await upload_and_create(files, batches, bodies)
            while not (batch := await batches.records.get("", batch.id)).ended:
                await asyncio.sleep(0.005)
            errors = files.path(batch.error_file_id).read_text().splitlines() if batch.error_file_id else []
            again = await asyncio.gather(
                batches.create("", batch.input_file_id, batch.endpoint, None, None), return_exceptions=True
            )
            await batches.stop()
            return report(batch, files), list(map(json.loads, errors)), not isinstance(again[0], ApiError)

    return asyncio.run(run())


def test_at_its_windows_end_a_batch_keeps_its_results_and_lists_the_rest_as_expired(tmp_path, monkeypatch):
    async def stuck_on_the_last(scope, receive, send):
        if (number := json.loads((await receive())["body"])["number"]) == 3:
            await receive()
        await JsonResponse({}, 499 if number == 3 else 200)(scope, receive, send)

    monkeypatch.setattr("server.jobs.batches.WINDOW_SECONDS", 3)
    batch, [error], _ = run_batch(tmp_path, stuck_on_the_last, [{"number": number} for number in range(4)])
    assert (batch["status"], batch["ids"]) == ("expired", [["r0", "r1", "r2"], ["r3"]])
    assert (error["response"], error["error"]["code"]) == (None, "batch_expired")


def test_results_that_fill_the_quota_end_the_batch_and_none_is_lost(tmp_path):
    bodies = [{"number": 1, "prompt": "x" * 5000}] * 10
    batch, errors, may_go_on = run_batch(tmp_path, echo, bodies, file_store_bytes=65_000)
    assert 3 <= batch["counts"][0] <= 5 and sum(batch["counts"]) == 10 and not may_go_on
    assert {error["error"]["code"] for error in errors} == {"file_quota_exceeded"}


@pytest.mark.parametrize(("statuses", "counts"), [([429, 503, 200], [1, 0]), ([503] * 4, [0, 1]), ([500], [0, 1])])
def test_a_full_queue_and_a_short_outage_are_waited_out(tmp_path, monkeypatch, statuses, counts):
    async def app(scope, receive, send):
        await JsonResponse({}, statuses.pop(0))(scope, receive, send)

    monkeypatch.setattr("server.jobs.own_call._UNAVAILABLE_PAUSES", [0.01] * 3)
    statuses = statuses.copy()
    monkeypatch.setattr(Batches, "_begin", once(Batches._begin))
    assert run_batch(tmp_path, app, [{}])[0]["counts"] == counts and not statuses


def once(method):
    calls = [method]
    return lambda *arguments: calls and calls.pop()(*arguments)
