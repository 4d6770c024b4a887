"""The tables of the records, and the way from each version of them to the next. docs/data-dir.md describes them."""

import sqlite3
from collections.abc import Sequence

APPLICATION_ID = int.from_bytes(b"Octv")

# Entry N takes version N to N + 1. One that has been released never changes.
MIGRATIONS = [
    """
    CREATE TABLE responses (owner TEXT NOT NULL, id TEXT NOT NULL, response BLOB NOT NULL, history BLOB NOT NULL,
        PRIMARY KEY (owner, id));
    CREATE TABLE background (id TEXT PRIMARY KEY, owner TEXT NOT NULL, runs INTEGER NOT NULL, is_open INTEGER NOT NULL,
        streams INTEGER NOT NULL, request BLOB NOT NULL, response BLOB NOT NULL);
    CREATE TABLE usage (owner TEXT NOT NULL, model TEXT NOT NULL, requests INTEGER NOT NULL,
        prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL,
        PRIMARY KEY (owner, model));
    CREATE TABLE files (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER NOT NULL, created_at INTEGER NOT NULL,
        expires_at INTEGER);
    CREATE INDEX files_by_owner ON files (owner, place);
    CREATE TABLE deleted_files (id TEXT PRIMARY KEY, owner TEXT NOT NULL, place INTEGER NOT NULL,
        deleted_at INTEGER NOT NULL);
    CREATE TABLE batches (place INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL,
        input_file TEXT NOT NULL, output_seconds INTEGER, loaded INTEGER NOT NULL, ended INTEGER NOT NULL,
        batch BLOB NOT NULL);
    CREATE INDEX batches_by_owner ON batches (owner, place);
    CREATE INDEX open_batches ON batches (input_file) WHERE NOT ended;
    CREATE TABLE batch_requests (batch TEXT NOT NULL, line INTEGER NOT NULL, custom_id TEXT NOT NULL,
        rank BLOB NOT NULL, body BLOB NOT NULL, PRIMARY KEY (batch, line));
    CREATE INDEX batch_order ON batch_requests (batch, rank, line);
    CREATE TABLE batch_results (batch TEXT NOT NULL, line INTEGER NOT NULL, failed INTEGER NOT NULL,
        result BLOB NOT NULL, PRIMARY KEY (batch, line));
    """,
]


def version_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def migrate(connection: sqlite3.Connection, migrations: Sequence[str]) -> None:
    """Each step is one transaction with its version, so a start that is killed leaves the old or the new."""
    for version, script in list(enumerate(migrations, 1))[version_of(connection) :]:
        marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version};"
        connection.executescript(f"BEGIN IMMEDIATE; {script}; {marks} COMMIT;")
