"""What each released format stored still opens whole. `formats/` has a fixture for each, written by that release."""

import contextlib
import json
import resource
import shutil
import sqlite3
import subprocess
import sys
import time

import openai
import pytest
from structlog.testing import capture_logs

from cache.disk.files import FORMAT, BlockBuffer, BlockFiles
from config.settings import Settings
from server.api.responses import compaction
from server.store.records import open_records
from server.store.schema import MIGRATIONS
from tests.e2e.batching import ended, results_of
from tests.e2e.live import wait_until
from tests.server.scripted import ScriptedServer
from tests.server.store.folders import execute, make_read_only
from tests.server.store.write_fixture import FIXTURES, SETTINGS, WRITTEN_AT

LATEST = len(MIGRATIONS)
each_format = pytest.mark.parametrize("version", range(1, LATEST + 1))
LAYOUT = "SELECT name, sql FROM sqlite_master ORDER BY name"


def restore(version, folder):
    """Makes the folder that the fixture stands for, and returns what is expected of it."""
    fixture = FIXTURES / f"records-{version}"
    shutil.copytree(fixture / "files", folder / "files")
    with contextlib.closing(sqlite3.connect(folder / "octavo.sqlite3")) as connection:
        connection.executescript((fixture / "records.sql").read_text())
        connection.execute("PRAGMA journal_mode = WAL")
    return json.loads((fixture / "expected.json").read_text())


def open_once(folder):
    with open_records(Settings(data_dir=str(folder))) as records:
        return records.writable


@pytest.fixture
def server(byte_level, tmp_path, monkeypatch):
    """One that has yet to start, at the time when the fixtures were written."""
    monkeypatch.setattr(time, "time", lambda: WRITTEN_AT)
    server = ScriptedServer(byte_level, data_dir=str(tmp_path), **SETTINGS)
    for _ in range(3):
        server.will_say("Done.")
    return server


def check_replies(server, expected):
    server.http.headers["authorization"] = "Bearer none"
    assert {path: server.http.get(path).text for path in expected["replies"]} == expected["replies"]
    assert server.http.get("/v1/usage").json()["completion_tokens"] >= expected["completion_tokens"] > 0
    for path in expected["replies"]:
        assert server.http.get(path, headers={"authorization": "Bearer other"}).status_code == 404


def check_open_work_ends(server, expected):
    client = server.openai
    output, errors = results_of(client, ended(client, client.batches.retrieve(expected["open_batch"])))
    assert sorted(line["response"]["body"]["choices"][0]["text"] for line in output) == ["Done.", "Three."]
    assert not errors
    assert wait_until(lambda: client.responses.retrieve(expected["open_response"]).output_text, "it") == "Done."
    assert any("Blue.<|im_end|>[user]A last one." in prompt for prompt in server.prompts)


@each_format
def test_records_open_whole_and_their_open_work_ends(server, tmp_path, version):
    expected = restore(version, tmp_path)
    with server:
        check_replies(server, expected)
        check_open_work_ends(server, expected)
        last = server.openai.responses.create(input="More.", previous_response_id=expected["previous"])
        assert all(text in server.prompts[-1] for text in ("Name a colour.", "Green.", "Rouge é."))
        assert last.store
        for [response_id] in execute(tmp_path, "SELECT id FROM responses"):
            server.openai.responses.delete(response_id)
    assert execute(tmp_path, "SELECT total(bytes) FROM response_bytes") == [(0,)]


def test_an_open_batch_that_format_1_accepted_in_utf_16_ends_whole(server, tmp_path):
    expected = restore(1, tmp_path)
    [[file_id]] = execute(tmp_path, "SELECT input_file FROM batches WHERE NOT ended")
    path = tmp_path / "files" / file_id
    path.write_bytes(uploaded := path.read_text().replace("\n", "\r\n").encode("utf-16"))
    with server:
        check_open_work_ends(server, expected)
    assert path.read_bytes() == uploaded


@each_format
def test_on_a_read_only_disk_they_are_read_as_they_are_and_upgraded_once_it_recovers(
    server, tmp_path, monkeypatch, version
):
    expected = restore(version, tmp_path)
    monkeypatch.setattr("server.jobs.stored_work._SECONDS_BETWEEN_OPENINGS", 0.05)
    with pytest.MonkeyPatch.context() as patches:
        make_read_only(patches)
        with server:
            check_replies(server, expected)
            for attempt in [
                lambda: server.openai.responses.delete(expected["previous"]),
                lambda: server.openai.responses.create(input="hi", background=True),
                lambda: server.openai.files.create(file=b"x", purpose="batch"),
                lambda: server.openai.batches.cancel(expected["open_batch"]),
            ]:
                with pytest.raises(openai.InternalServerError, match="Read-only file system"):
                    attempt()
            assert execute(tmp_path, "PRAGMA user_version") == [(version,)]
            patches.undo()
            check_open_work_ends(server, expected)
            check_replies(server, expected)
    assert execute(tmp_path, "PRAGMA user_version") == [(LATEST,)] and not execute(tmp_path, "SELECT 1 FROM background")


@each_format
def test_upgraded_records_are_laid_out_as_new_ones_are(tmp_path, version):
    """It fails if a released migration is edited."""
    restore(version, tmp_path / "old")
    assert open_once(tmp_path / "old") and open_once(tmp_path / "new")
    assert execute(tmp_path / "old", LAYOUT) == execute(tmp_path / "new", LAYOUT)


def test_responses_of_format_1_get_their_30_days_from_the_upgrade(tmp_path):
    restore(1, tmp_path)
    before = int(time.time())
    open_once(tmp_path)
    lives = [expires_at - 30 * 24 * 3600 for [expires_at] in execute(tmp_path, "SELECT expires_at FROM responses")]
    assert len(lives) == 3 and all(before <= start <= time.time() for start in lives)


KILLED_UPGRADE = """
import os, sqlite3, sys
from server.store.schema import MIGRATIONS, migrate
connection = sqlite3.connect(sys.argv[1], isolation_level=None)
connection.execute("DELETE FROM usage")  # which only the log holds
connection.execute("PRAGMA cache_size = 1")  # so that the upgrade's pages reach the log too
connection.set_trace_callback(lambda statement: "COMMIT" in statement and os.kill(os.getpid(), 9))
migrate(connection, MIGRATIONS)
"""


def test_an_upgrade_that_is_killed_changes_nothing_and_a_full_disk_still_shows_what_the_log_holds(tmp_path):
    restore(1, tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED_UPGRADE, tmp_path / "octavo.sqlite3"]).returncode == -9
    counts = "SELECT (SELECT count(*) FROM responses), (SELECT count(*) FROM usage)"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with capture_logs():  # the test's output is a file too
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            with open_records(Settings(data_dir=str(tmp_path))) as records:
                found = records.writable, records.read_now(lambda connection: connection.execute(counts).fetchone())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == (False, (3, 0)) and execute(tmp_path, "PRAGMA user_version") == [(1,)]
    assert open_once(tmp_path) and execute(tmp_path, counts) == [(3, 0)]


def test_a_compaction_item_of_format_1_gives_its_summary():
    assert compaction.opened("octavo-summary:1:SXQgaXMgw6ku", "input") == "It is é."


def test_a_block_of_the_current_format_is_found_by_its_key_and_read():
    """One of an earlier format is only a miss."""
    files, block = BlockFiles(FIXTURES / f"blocks-{FORMAT}", b"fixture", 64), BlockBuffer(64)
    assert files.read(files.name((0, b"\1" * 16)), block) and block.payload == bytes(range(64))
