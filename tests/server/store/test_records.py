"""The data folder's records: their versions, and a disk that cannot be written."""

import asyncio
import time

import pytest
from structlog.testing import capture_logs

from config.errors import StartupError
from config.settings import Settings
from server.errors import ApiError
from server.inference.response_store import StoredResponse
from server.store import schema
from server.store.files import Files
from server.store.records import open_records
from server.store.responses import DiskStores
from tests.server.store.folders import execute, make_read_only

ENTRY = StoredResponse(b"{}", b"[]")


@pytest.fixture(autouse=True)
def _no_warning_yet(monkeypatch):
    monkeypatch.setattr("server.disk_warning._given", False)


def with_stores(folder, work, tenant="", **settings):
    with open_records(settings := Settings(data_dir=str(folder), **settings)) as records:
        return asyncio.run(DiskStores(settings, records).of(tenant).consult(work))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "said"),
    [("PRAGMA user_version = 99", "newer Octavo: its format is 99"), ("PRAGMA application_id = 1", "not Octavo's")],
)
def test_records_of_a_newer_version_or_another_program_are_refused_and_left_as_they_are(tmp_path, change, said):
    with_stores(tmp_path, lambda store: store.put("a", ENTRY))
    execute(tmp_path, change)
    before = contents(tmp_path)
    with pytest.raises(StartupError, match=said):
        with_stores(tmp_path, repr)
    assert contents(tmp_path) == before


def test_a_file_that_is_no_database_and_a_folder_that_is_a_file_are_refused(tmp_path):
    (path := tmp_path / "octavo.sqlite3").write_text("x" * 5000)
    for folder, said in (tmp_path, "cannot be read"), (path, "not a folder"):
        with pytest.raises(StartupError, match=said):
            with_stores(folder, repr)
    assert path.read_text() == "x" * 5000


def test_a_migration_keeps_the_data_and_one_that_fails_changes_nothing(tmp_path, monkeypatch):
    with_stores(tmp_path, lambda store: store.put("a", ENTRY))
    version, step = len(schema.MIGRATIONS), "CREATE TABLE later AS SELECT id FROM responses"
    monkeypatch.setattr("server.store.records.MIGRATIONS", [*schema.MIGRATIONS, f"{step}; SELECT absent"])
    with pytest.raises(StartupError, match="must be upgraded"):
        with_stores(tmp_path, repr)
    assert execute(tmp_path, "PRAGMA user_version") == [(version,)]
    monkeypatch.setattr("server.store.records.MIGRATIONS", [*schema.MIGRATIONS, step])
    assert with_stores(tmp_path, lambda store: store.get("a")) == ENTRY
    assert (execute(tmp_path, "PRAGMA user_version"), execute(tmp_path, "SELECT * FROM later")) == (
        [(version + 1,)],
        [("a",)],
    )


def test_the_responses_of_an_absent_key_wait_for_it(tmp_path):
    with_stores(tmp_path, lambda store: store.put("a", ENTRY), "key-1", api_key="k")
    with pytest.raises(ApiError, match="not found"):
        with_stores(tmp_path, lambda store: store.get("a"))
    assert with_stores(tmp_path, lambda store: store.get("a"), "n", api_key="j,n: k") == ENTRY


@pytest.mark.parametrize("has_records", [True, False])
def test_on_a_read_only_disk_what_is_there_is_read_and_one_warning_is_given(tmp_path, monkeypatch, has_records):
    if has_records:
        with_stores(tmp_path, lambda store: store.put("a", ENTRY))
    make_read_only(monkeypatch)
    with capture_logs() as logs:
        assert with_stores(tmp_path, lambda store: (store.put("b", ENTRY), store.get("b"))) == (True, ENTRY)
        if has_records:
            assert with_stores(tmp_path, lambda store: store.get("a")) == ENTRY
        with pytest.raises(ApiError, match="Read-only file system"):
            with_stores(tmp_path, lambda store: (store.put("b", ENTRY), store.delete("b")))
    assert [log["event"] for log in logs] == ["data_dir_failing"]


def test_a_file_expires_and_a_draft_that_a_kill_left_is_deleted(tmp_path, monkeypatch):
    (folder := tmp_path / "files").mkdir()
    for name in ("file-" + "0" * 32, "notes.txt"):
        (folder / name).touch()

    async def run(files):
        for seconds in (3600, None):
            async with files.draft("") as draft:
                await files.keep(draft, await draft.finish("name", "batch", seconds))
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3601)
        await files.sweep()
        return draft.id, await files.page("", None, None, True, 9)

    with open_records(Settings(data_dir=str(tmp_path))) as records:
        lasting, listed = asyncio.run(run(Files(folder, records, 1 << 20)))
    assert [file.id for file in listed] == [lasting] and {path.name for path in folder.iterdir()} == {
        lasting,
        "notes.txt",
    }
