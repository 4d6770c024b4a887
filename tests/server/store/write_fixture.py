"""Writes the fixture of the records' current format: `python -m tests.server.store.write_fixture`.

Run it once for each new format. The fixture of a format that has been released never changes.
"""

import contextlib
import json
import shutil
import sqlite3
import tempfile
from pathlib import Path
from unittest import mock

from server.startup.hub import fetch_model
from server.startup.tokenizer_files import load_tokenizer
from server.store.schema import APPLICATION_ID, MIGRATIONS
from tests.e2e.batching import ended, jsonl, start_batch
from tests.e2e.live import MODEL, wait_until
from tests.server.scripted import ScriptedServer

FIXTURES = Path(__file__).with_name("formats")
WRITTEN_AT = 1_700_000_000  # the clock stands still, for the writer and for the tests
SETTINGS = {"api_key": "ops: none,other"}  # the test client's key is "none"


def use(server):
    """Leaves some of everything in the folder, and returns what a later server must make of it."""
    client = server.openai
    server.http.headers["authorization"] = "Bearer none"
    for text in ("Blue.", "Green.", "Rouge é.", "One.", "Two."):
        server.will_say(text)
    first = client.responses.create(input="Name a colour.")
    second = client.responses.create(input="Another.", previous_response_id=first.id)
    *_, last = client.responses.create(input="In French.", previous_response_id=second.id, background=True, stream=True)
    batch = ended(client, start_batch(client, jsonl([{"prompt": "Count."}] * 2)))

    server.will_say("Three.")
    server.will_say("", "never")
    open_batch = start_batch(client, jsonl([{"prompt": "Count on."}] * 2))
    wait_until(lambda: len(server.prompts) == 7, "both lines")
    wait_until(lambda: client.batches.retrieve(open_batch.id).request_counts.completed, "a result")
    server.will_say("", "never")
    open_response = client.responses.create(input="A last one.", previous_response_id=first.id, background=True)
    wait_until(lambda: len(server.prompts) == 8, "the response")

    paths = [f"/v1/batches/{batch.id}", f"/v1/responses/{last.response.id}?stream=true&starting_after=1"]
    for response in first, second, last.response:
        paths += [f"/v1/responses/{response.id}", f"/v1/responses/{response.id}/input_items"]
    for file_id in batch.input_file_id, batch.output_file_id:
        paths += [f"/v1/files/{file_id}", f"/v1/files/{file_id}/content"]
    return {
        "replies": {path: server.http.get(path).raise_for_status().text for path in paths},
        "completion_tokens": server.http.get("/v1/usage").json()["completion_tokens"],
        "previous": last.response.id,
        "open_batch": open_batch.id,
        "open_response": open_response.id,
    }


def dump(database):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        [vacuums] = connection.execute("PRAGMA auto_vacuum").fetchone()
        marks = [f"PRAGMA application_id = {APPLICATION_ID};", f"PRAGMA user_version = {len(MIGRATIONS)};"]
        return "\n".join([f"PRAGMA auto_vacuum = {vacuums};", *connection.iterdump(), *marks, ""])


def main():
    (fixture := FIXTURES / f"records-{len(MIGRATIONS)}").mkdir()
    tokenizer = load_tokenizer(fetch_model(MODEL, weights=True))
    with tempfile.TemporaryDirectory() as folder, mock.patch("time.time", lambda: WRITTEN_AT):
        with ScriptedServer(tokenizer, data_dir=folder, **SETTINGS) as server:
            expected = use(server)
        (fixture / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        (fixture / "records.sql").write_text(dump(Path(folder, "octavo.sqlite3")))
        shutil.copytree(Path(folder, "files"), fixture / "files", copy_function=shutil.copyfile)


if __name__ == "__main__":
    main()
